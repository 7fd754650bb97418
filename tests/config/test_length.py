"""training.tokens and lr_scheduler.decay_steps, from the file and the flags to the schedule."""

import pytest
from config_files import load, refusal

from titanlite.config import Config, to_toml
from titanlite.config.length import describe_budget, with_steps
from titanlite.config.loading import check_config
from titanlite.errors import ConfigError
from titanlite.optim import learning_rate

STEPS, TOKENS = "training.steps = 7\n", 'training.tokens = "1M"\n'
RATIO, DECAY = "lr_scheduler.decay_ratio = 0.5\n", "lr_scheduler.decay_steps = 30\n"


@pytest.mark.parametrize(
    ("written", "count"),
    [
        ('"200B"', 200 * 10**9),
        ('"1.5T"', 1500 * 10**9),
        ('"4.1m"', 4_100_000),  # 4.1 * 1e6 is not a whole number in floating point
        ('" 64 k "', 64_000),
        ("2e11", 200 * 10**9),
        ('"2.5E3"', 2500),
        ("1_000", 1000),
        ('"1_000"', 1000),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_a_budget_in_a_file_or_a_flag(tmp_path, written, count):
    assert load(tmp_path, f"training.tokens = {written}").training.tokens == count
    flag = ["--training.tokens=" + written.strip('" ').replace(" ", "")]
    assert load(tmp_path, STEPS, *flag).training.tokens == count


@pytest.mark.parametrize(
    "written",
    ['"200G"', '"1,5B"', '"B"', '"-1M"', '"0B"', '"1.0005K"', '"nan"', "0", "1.5", "inf", "true"],
)
def test_a_bad_budget_is_the_only_problem_named(tmp_path, written):
    message = refusal(tmp_path, f"training.tokens = {written}\nlr_scheduler.decay_steps = 20000")
    assert message.startswith("training.tokens = ") and "is not valid" in message
    assert "decay_steps" not in message


def test_an_absurd_budget_is_refused(tmp_path):
    assert "too large" in refusal(tmp_path, 'training.tokens = "99999999999T"')


@pytest.mark.parametrize(
    ("text", "flags", "steps"),
    [
        (STEPS, "--training.tokens 1M", 1000),
        (TOKENS, "--training.steps 7", 7),
        (TOKENS, "--Training.Steps 7", 7),
        (TOKENS, "--training.tokens 1000001", 1001),
        (TOKENS, "--training.tokens 1", 1),
        (STEPS, "--training.tokens None", 7),
        (STEPS + 'training.tokens = ""', "", 7),
        (TOKENS, "--training.tokens None --training.steps 7", 7),
    ],
)
def test_a_flag_overrides_either_form_of_the_length(tmp_path, text, flags, steps):
    config = load(tmp_path, "training.seq_len = 100\n" + text, flags)
    assert with_steps(config, global_batch=10).training.steps == steps


def test_a_flag_overrides_either_form_of_the_decay(tmp_path):
    def decay(text, flags):
        schedule = load(tmp_path, text, flags).lr_scheduler
        return schedule.decay_ratio, schedule.decay_steps

    assert decay(RATIO, "--lr_scheduler.decay_steps 0") == (None, 0)
    assert decay(DECAY, "--lr_scheduler.decay_ratio 0.1") == (0.1, None)
    assert decay(DECAY, "--lr_scheduler.decay_ratio None") == (None, 30)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (STEPS + TOKENS, ""),
        (RATIO + DECAY, ""),
        ("", "--training.steps 10000 --training.tokens 1M"),
        (RATIO, "--lr_scheduler.decay_steps 3 --lr_scheduler.decay_ratio 0.5"),
    ],
)
def test_both_forms_in_one_place_are_refused(tmp_path, text, flags):
    assert "two ways to give one length. Remove one" in refusal(tmp_path, text, flags)


def test_a_config_made_in_python_follows_the_same_rules(tmp_path):
    changed = check_config(load(tmp_path, STEPS).replace({"training.tokens": "2K"}))
    assert changed.training.tokens == 2000
    assert changed.replace({"training.steps": 3}).training.tokens is None
    with pytest.raises(ConfigError, match="Remove one"):
        check_config(Config(training={"steps": 7, "tokens": "2K"}))


def test_a_printed_config_keeps_the_budget_and_loads_again(tmp_path):
    again = load(tmp_path, to_toml(load(tmp_path, TOKENS + DECAY)))
    assert (again.training.tokens, again.lr_scheduler.decay_steps) == (10**6, 30)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--lr_scheduler.decay_steps 2", [0.5, 1, 1, 1, 1, 0.5]),
        ("--lr_scheduler.decay_steps 4", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("--lr_scheduler.decay_steps 0", [0.5, 1, 1, 1, 1, 1]),
        ("--lr_scheduler.decay_steps 4 --lr_scheduler.total_steps 8", [0.5, 1, 1, 1, 1, 0.75]),
    ],
)
def test_decays_worked_out_by_hand(tmp_path, flags, expected):
    text = (
        "training = {seq_len = 10, tokens = 120}\noptimizer.lr = 1\nlr_scheduler.warmup_steps = 2"
    )
    config = with_steps(load(tmp_path, text, flags), global_batch=2)
    assert [learning_rate(config, step) for step in range(1, 7)] == expected


def test_a_decay_that_would_overlap_the_warmup_is_refused(tmp_path):
    assert "Use at most 29" in refusal(tmp_path, DECAY, "--training.steps 229")
    assert "lr_scheduler.total_steps gives the schedule 10 steps" in refusal(
        tmp_path, DECAY + TOKENS, "--lr_scheduler.total_steps 10"
    )
    config = load(tmp_path, TOKENS + "training.seq_len = 1\nlr_scheduler.decay_steps = 20000")
    assert with_steps(config, global_batch=10).training.steps == 100_000
    with pytest.raises(ConfigError, match="tokens = 1,000,000 gives the schedule 10000 steps"):
        with_steps(config, global_batch=100)


@pytest.mark.parametrize("length", ["--training.steps 30", "--training.tokens 300"])
def test_a_branch_as_long_as_its_decay_is_told_that_its_parent_counts(tmp_path, length):
    def problem(flags):
        with pytest.raises(ConfigError) as error:
            with_steps(load(tmp_path, DECAY + "training.seq_len = 10", f"{length} {flags}"), 1)
        return str(error.value)

    origin = f"--checkpoint.initial_load_path {tmp_path}"
    assert "includes its parent's" in problem(f"{origin} --checkpoint.no-initial_load_model_only")
    assert "parent" not in problem(origin)


def test_a_budget_that_ends_within_the_warmup_says_so(tmp_path):
    config = load(tmp_path, TOKENS + "training.seq_len = 100")
    assert describe_budget(config, global_batch=49).endswith("which make 1,004,500.")
    assert describe_budget(config, global_batch=50).endswith("warm up, and none decays.")
