"""The one helper through which torch is patched."""

import ast
from types import SimpleNamespace

import pytest
from harness import ROOT

from titanlite.errors import RunError
from titanlite.shims.patching import patch, patched


def test_a_patch_replaces_only_what_exists():
    owner = SimpleNamespace(present=1, unset=None)
    patch(owner, "present", 2)
    patch(owner, "unset", 3)
    with pytest.raises(RunError, match=r"has no pytest\.gone.*constraints\.txt"):
        patch(pytest, "gone", 4)
    with pytest.raises(RunError, match="gone"), patched(owner, "gone", 4):
        pass
    assert vars(owner) == {"present": 2, "unset": 3} and not hasattr(pytest, "gone")


def test_a_temporary_patch_leaves_no_trace_even_after_an_error():
    class Base:
        @staticmethod
        def static():
            return "static"

        def inherited(self):
            return "inherited"

    class Derived(Base):
        pass

    with pytest.raises(KeyError), patched(Base, "static", 1), patched(Derived, "inherited", 2):
        assert (Derived.static, Derived.inherited) == (1, 2)
        raise KeyError
    assert (Derived().static(), Derived().inherited()) == ("static", "inherited")
    assert "inherited" not in vars(Derived)


def test_a_temporary_patch_can_wrap_a_function_that_is_called_again():
    owner = SimpleNamespace(value=1)
    read = patched(owner, "value", 2)(lambda: owner.value)
    assert (read(), owner.value, read(), owner.value) == (2, 1, 2, 1)


def test_the_product_patches_torch_in_no_other_way():
    """It imports no mock, and assigns nothing to what it imported from torch, settings aside."""
    found = []
    for path in (ROOT / "titanlite").rglob("*.py"):
        nodes, from_torch = list(ast.walk(ast.parse(path.read_text()))), set()
        for node in nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                source = getattr(node, "module", None) or alias.name
                if source.startswith("unittest"):
                    found.append(f"{path.name}: {source}")
                if source.startswith("torch"):
                    from_torch.add(alias.asname or alias.name.split(".")[0])
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                target = ast.unparse(node).split(".")
                if target[0] in from_torch and not {"config", "backends"} & set(target):
                    found.append(f"{path.name}: {'.'.join(target)}")
    assert found == []
