"""`titanlite generate` prints a prompt and a model's continuation of it, or its answer."""

import math

from titanlite.cli import MODEL_HELP, plain_parser
from titanlite.errors import ConfigError


def main(argv: list[str]) -> None:
    parser = plain_parser("generate")
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--prompt", default="", metavar="TEXT", help="the text to continue (default: none)"
    )
    parser.add_argument(
        "--chat", action="store_true", help="ask the prompt by the chat template; print the answer"
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message, for --chat")
    parser.add_argument(
        "--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default 0.8)"
    )
    parser.add_argument(
        "--max-new-tokens", type=int, default=128, metavar="N", help="(default 128)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="another gives another sample (default 0)"
    )
    parser.add_argument("--tokenizer", metavar="PATH", help="for a model that has none")
    parser.add_argument(
        "--model.block", dest="block", metavar="MODULE:CLASS", help="as in the checkpoint's run"
    )
    parser.add_argument(
        "--model.converters",
        dest="converters",
        default="",
        metavar="MODULE:FUNCTION,...",
        help="likewise",
    )
    options = parser.parse_args(argv)
    for flag, limit in (("temperature", math.inf), ("max-new-tokens", math.inf), ("seed", 2**64)):
        if not 0 <= (value := getattr(options, flag.replace("-", "_"))) < limit:
            raise ConfigError(f"--{flag} {value} is out of range. Give a number from 0 up.")
    for flag in ("prompt", "system"):
        try:
            (getattr(options, flag) or "").encode()
        except UnicodeEncodeError:
            raise ConfigError(
                f"--{flag} is not UTF-8 text. Convert it, for example with iconv."
            ) from None
    if options.chat and not options.prompt:
        raise ConfigError("--chat needs a message to answer. Give it with --prompt.")
    if options.system is not None and not options.chat:
        raise ConfigError("--system is a message of a chat. Add --chat.")

    from titanlite.evaluation.generation import answer, generate
    from titanlite.huggingface.loading import own_code
    from titanlite.huggingface.pretrained import open_pretrained

    settings = own_code(options.block, options.converters)
    model = open_pretrained(options.model, fetch=True)
    tokenizer, limit = model.tokenizer(options.tokenizer), options.max_new_tokens
    prompt, temperature = options.prompt, options.temperature
    if options.chat:
        texts = {"system": options.system, "user": prompt}
        messages = [{"role": role, "content": t} for role, t in texts.items() if t is not None]
        print(answer(model, settings, tokenizer, messages, temperature, limit, options.seed))
    else:
        print(generate(model, settings, tokenizer, prompt, temperature, limit, options.seed))
