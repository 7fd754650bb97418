# Run ./scripts/test.sh once first: the hooks use the pinned tools in .venv. Then: pre-commit install
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, language: system, types: [python], entry: .venv/bin/ruff check --fix }
      - { id: format, name: ruff format, language: system, types: [python], entry: .venv/bin/ruff format }
      - { id: mypy, name: mypy, language: system, types: [python], pass_filenames: false, entry: .venv/bin/mypy }
      - id: reference
        name: configuration reference
        language: system
        files: ^titanlite/config/
        pass_filenames: false
        entry: .venv/bin/python scripts/write_reference.py --check
