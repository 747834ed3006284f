"""`python -m demo`: one PR's life, with the real `shardbot serve`, real git and torch, and a stand-in for GitHub."""

import re
import tempfile
from pathlib import Path

from rich.console import Console

from shardbot.runner.sandbox import Sandbox
from tests.checkout import Checkout
from tests.standin import StandIn
from tests.standin.service import Service
from tests.xfails.sample import TENSOR_OPS, TEST_FILE, add_replicating_strategy, add_test_file

RULES = "torch/distributed/tensor/_ops/_math_ops.py"
RIGHT, WRONG = 'aten.amin.default: "min"', 'aten.amin.default: "max"'
POINTWISE, HARDSHRINK = "torch/distributed/tensor/_ops/_pointwise_ops.py", "    aten.hardshrink.default,\n"
AFTER_FLIP = "\n\n\n@register_single_dim_strategy(\n    [aten._fft"
PATIENCE_SECONDS = 1800

console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def step(text):
    console.print(f"\n==> {text}", style="bold cyan")


def show_comment(title, text):
    console.rule(title)
    console.print(re.sub(r"^<!--.*-->\n", "", text).rstrip())
    console.rule()


def show_result(bot, number, head, *, expected):
    """Wait for the check on `head`, and print it under the report comment, whose text is returned."""
    with console.status("Validating"):
        bot.until(lambda: any(run["conclusion"] for run in bot.github.checks_on(head)), timeout=PATIENCE_SECONDS)
    check, [comment] = bot.check(head), bot.github.bot_comments(number)
    show_comment(f"Comment {comment['id']} on PR #{number}", comment["body"])
    console.print(f"Check on {head[:7]}: {check['conclusion']}. {check['output']['title']}", style="bold")
    if check["conclusion"] != expected:
        raise SystemExit(f"The check should have ended in {expected}. The service's log:\n{bot.log()[-3000:]}")
    return comment["body"]


def make_mistakes(checkout):
    checkout.edit(RULES, RIGHT, WRONG)
    checkout.edit(POINTWISE, HARDSHRINK, f"{HARDSHRINK}    aten.hardsigmoid.default,\n")  # It never decreases.
    checkout.edit(TENSOR_OPS, f" + _pass_through_partials(){AFTER_FLIP}", AFTER_FLIP)
    add_replicating_strategy(checkout, "aten.put.default")  # Its xfail entry stays, though its tests now pass.
    # This one's entry goes, which also switches on its unbacked test, and that cannot tell whether a size is below 4.
    add_replicating_strategy(checkout, "aten.renorm.default")
    signature = "def replicate_renorm(op, args_schema, kwargs_schema):\n"
    checkout.edit(TENSOR_OPS, signature, f"{signature}    if args_schema[0].shape[0] < 4:\n        return []\n")
    checkout.edit(TEST_FILE, '    xfail("renorm"),\n', "")


def apply_patch(checkout, comment):
    patch = re.search(r"^```diff\n((?:diff |--- ).*?)^```$", comment, re.DOTALL | re.MULTILINE)
    if patch is None:
        raise SystemExit("The comment should have had a patch for the xfail lists.")
    (file := checkout.root.parent / "xfails.patch").write_text(patch[1])
    checkout.git("apply", file)


def play(folder):
    step("Making a repository from the installed torch's DTensor sources, with a small xfail test file")
    checkout = Checkout(folder / "pytorch")
    add_test_file(checkout)
    checkout.commit("Add DTensor op tests")
    checkout.git("switch", "--quiet", "--create", "topic")

    problem = Sandbox().problem()
    step("Starting a stand-in for GitHub on loopback, and `shardbot serve` in blocking mode")
    console.print(f"The sandbox is off, because {problem}." if problem else "PR code will run under bubblewrap.")
    settings = {"mode": "blocking", "sandbox": "off" if problem else "on", "budget": 10}
    with StandIn(checkout.root) as github, Service(github, folder / "bot", **settings) as bot:
        step("Opening a PR that reduces amin across ranks with max, and changes the rules of four more ops")
        console.print("This takes a minute or two.")
        make_mistakes(checkout)
        number = github.open_pull(head := checkout.commit("Change some rules"))
        comment = show_result(bot, number, head, expected="failure")

        step(f"Commenting `{(command := '@shardbot validate amax')}`")
        with console.status("Validating"):
            reply = bot.ask(number, command, timeout=PATIENCE_SECONDS)
        show_comment("The reply", reply)

        step("Pushing the fix, with the comment's patch applied")
        checkout.edit(RULES, WRONG, RIGHT)
        apply_patch(checkout, comment)
        github.push(number, head := checkout.commit("Fix amin, and update the xfail lists"))
        show_result(bot, number, head, expected="success")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="shardbot-demo-") as scratch:
        play(Path(scratch))
