import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardbot.gate.commands import Help, Mistake, Validate, Waive, find_commands, parse_command
from shardbot.render.github import messages

SQUEEZE = Validate(ops=("squeeze",))


def read(comment):
    return [parse_command(line) for line in find_commands(comment, name="shardbot")]


COMMANDS = {
    "plain": ("@shardbot validate squeeze", SQUEEZE),
    "case and spaces": ("  @ShardBot \t VALIDATE\u00a0 squeeze  ", SQUEEZE),
    "CRLF and other lines": ("Thanks!\r\n@shardbot validate squeeze\r\nLet's see.\r\n", SQUEEZE),
    "backticks and a full stop": ("@shardbot: validate `squeeze`.", SQUEEZE),
    "the App's login": ("@shardbot[bot] validate --op squeeze", SQUEEZE),
    "in a list": ("- @shardbot validate squeeze", SQUEEZE),
    "after a quote": ("> why?\n\n@shardbot validate squeeze", SQUEEZE),
    "after inline code tags": ("<code>x</code>\n@shardbot validate squeeze", SQUEEZE),
    "twice": ("@shardbot validate squeeze\n@shardbot  validate squeeze", SQUEEZE),
    "a question": ("@shardbot validate squeeze?", SQUEEZE),
    "a glob that ends a question": ("@shardbot validate `squeeze?`?", Validate(ops=("squeeze?",))),
    "a call": ("@shardbot validate squeeze(x, dim=0) please", SQUEEZE),
    "a method": ("@shardbot validate torch.Tensor.squeeze(), Tensor.squeeze", SQUEEZE),
    "F and a list": ("@shardbot validate F.mse_loss and sum", Validate(ops=("nn.functional.mse_loss", "sum"))),
    "bold": ("**@shardbot validate squeeze**", SQUEEZE),
    "bold in parts": ("**@shardbot** validate **squeeze**", SQUEEZE),
    "italics": ("_@shardbot validate squeeze_", SQUEEZE),
    "bold in HTML": ("<b>@shardbot validate squeeze</b>", SQUEEZE),
    "after a pasted image": ('<img width="9" alt="a" src="x" />\r\n@shardbot validate squeeze', SQUEEZE),
    "after an image in Markdown": ("![a](x) @shardbot validate squeeze", SQUEEZE),
    "a reason that looks like HTML": ("@shardbot waive a1b2 Partial<sum> only", Waive("a1b2", "Partial<sum> only")),
    "no ops": ("@shardbot validate!", Validate()),
    "commas, globs and underscores": (
        "@shardbot validate *sum*,aten.add_.Tensor , __and__ mm mm",
        Validate(ops=("*sum*", "aten.add_.Tensor", "__and__", "mm")),
    ),
    "options": (
        "@shardbot validate --dtype=torch.BFloat16 mm —world-size 4 --max_samples 3",
        Validate(ops=("mm",), dtype="bfloat16", world_size=4, max_samples=3),
    ),
    "waiver": ("@shardbot Waive `A1B2`: fixed in the next PR", Waive("a1b2", "fixed in the next PR")),
    "waiver with links": (
        "@shardbot waive a1b2 see [the issue](https://example.invalid/1) and <https://example.invalid/2>",
        Waive("a1b2", "see the issue (https://example.invalid/1) and https://example.invalid/2"),
    ),
    "help": ("@shardbot help", Help()),
    "a bare mention": ("@shardbot", Help()),
    "misspelt command": ("@shardbot valdiate mm", Mistake("There is no command", "valdiate", "validate")),
    "misspelt option": ("@shardbot validate --dtpye int8", Mistake("There is no option", "--dtpye", "--dtype")),
    "misspelt dtype": ("@shardbot validate --dtype flaot32", Mistake("There is no dtype", "flaot32", "float32")),
    "too many ranks": ("@shardbot validate --world-size 999", Mistake("`--world-size` takes a number from 2 to 8")),
    "shell text": ("@shardbot validate $(id)", Mistake("No op has a name like", "$(id)")),
    "waiver without a reason": ("@shardbot waive a1b2", Mistake("A waiver needs a finding's ID and a reason")),
}
NOT_COMMANDS = {
    "quote": "> @shardbot validate",
    "nested quote": "> a\n> > @shardbot validate",
    "quote continued without a marker": "> a\n@shardbot validate",
    "quote in a list": "- > @shardbot validate",
    "fence": "```\n@shardbot validate\n```",
    "unclosed fence": "~~~\n\n@shardbot validate",
    "indented code": "    @shardbot validate",
    "code span": "`@shardbot validate`",
    "code span over lines": "`a\n@shardbot validate`",
    "HTML comment": "<!--\n\n@shardbot validate\n\n-->",
    "HTML quote": "<blockquote>\n\n@shardbot validate\n\n</blockquote>",
    "HTML code": "a <code>\n@shardbot validate\n</code>",
    "unclosed HTML comment": "<!--\n@shardbot validate",
    "HTML code after an image": '<img src="x">\n<pre>\n@shardbot validate\n</pre>',
    "code span after an image": '<img src="x">\n`@shardbot validate`',
    "link": "[@shardbot validate](x)",
    "in a sentence": "You could try @shardbot validate squeeze here",
    "another account": "@shardbot-dev validate",
    "our own help": messages.help_text("shardbot"),
}


@pytest.mark.parametrize(("comment", "command"), COMMANDS.values(), ids=COMMANDS)
def test_commands_are_read_as_people_type_them(comment, command):
    assert read(comment) == [command]


@pytest.mark.parametrize("comment", NOT_COMMANDS.values(), ids=NOT_COMMANDS)
def test_a_mention_is_not_always_a_command(comment):
    assert read(comment) == []


def test_only_a_bare_validate_may_replace_the_verdict():
    assert Validate().is_full
    assert not any(command.is_full for command in (SQUEEZE, Validate(max_samples=1), Validate(dtype="bool")))


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["", "validate ", "validate --dtype ", "validate --world-size ", "waive "]), st.text())
def test_no_text_breaks_the_parser_or_reaches_a_run_as_an_option(start, text):
    for command in read(f"@shardbot {start}{text}"):
        assert not any(op.startswith("-") or not op.isascii() for op in getattr(command, "ops", ()))
