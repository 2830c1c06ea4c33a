"""The expected results are those of Docker's reference for Dockerfiles."""

import contextlib
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentenv.errors import BuildError
from agentenv.storage.snapshots.manifest import GuestDefaults
from agentenv.templates.dockerfile.plans import plan
from agentenv.templates.dockerfile.stages import Variables
from agentenv.templates.steps import SETTINGS, Scope, Step, configured


def steps(text, **arguments):
    return [(each.kind, *each.arguments) for each in plan(text, arguments).stages[-1].steps]


async def resolved(text, image=(), **arguments):
    """As the server takes them, on an image that has these variables."""
    made = plan(text, arguments)
    scope, environment, found = Scope(made.escape, "arm64"), dict(image), []
    for each in made.stages[-1].steps:
        step = await scope.resolve(Step(each.kind, each.arguments), environment)
        if step and step.kind == "ENV":
            environment |= dict(zip(step.arguments[::2], step.arguments[1::2], strict=True))
        found += [step] if step else []
    return environment, found


@pytest.mark.parametrize(
    ("lines", "command"),
    [
        ("", "base-entry base-command"),
        ("CMD a", "base-entry base-shell -c a"),
        ('ENTRYPOINT ["e"]', "e"),
        ('ENTRYPOINT [""]\nCMD ["a", "b c"]', "a 'b c'"),
        ("ENTRYPOINT []\nCMD a $B", "base-shell -c 'a $B'"),
        ('ENTRYPOINT ["e"]\nCMD ["a"]', "e a"),
        ('CMD a\nENTRYPOINT ["e"]', "e base-shell -c a"),
        ('SHELL ["bash", "-ec"]\nENTRYPOINT e', "bash -ec e"),
        ('CMD ["a"]\nFROM first\nENTRYPOINT ["e"]', "e"),
        ('ENTRYPOINT ["e"]\nFROM first\nCMD ["a"]', "e a"),
        ('CMD ["a"]\nCMD []', "base-entry"),
    ],
)
def test_entrypoint_and_cmd_make_the_start_command(lines, command):
    inherited = {"entrypoint": ["base-entry"], "command": ["base-command"]}
    defaults = GuestDefaults(user="", environment={}, shell=["base-shell", "-c"], **inherited)
    for kind, *arguments in steps(f"FROM image AS first\n{lines}"):
        assert kind in SETTINGS
        defaults = configured(defaults, Step(kind, tuple(arguments)))
    assert shlex.join(defaults.entrypoint + defaults.command) == command


def test_a_bases_onbuild_instructions_run_once_and_first():
    text = "FROM image AS first\nONBUILD RUN own\nFROM first AS second\nRUN last\nFROM second"
    made = plan(text, {}, triggers_of={"image": ["COPY . /app", "RUN make"]}.get)
    assert [(step.kind, *step.arguments[:1]) for step in made.stages[-1].steps] == [
        *(("ONBUILD",), ("COPY", ""), ("RUN", "make"), ("ONBUILD", "RUN own")),
        *(("ONBUILD",), ("RUN", "own"), ("RUN", "last")),
    ]


def test_run_has_every_form():
    assert steps(
        'FROM i\nRUN ["a", "$B"]\nRUN a \\\n# gone\n b\nRUN <<-EOF\n\tone\n\ttwo\n\tEOF\n'
        "RUN cat <<A >a && cat <<'B' >b\n1\nA\n$2\nB\n"
    ) == [
        ("EXEC", "a", "$B"),
        ("RUN", "a  b"),
        ("RUN", "one\ntwo\n"),
        ("RUN", "cat <<A >a && cat <<'B' >b\n1\nA\n$2\nB"),
    ]


def test_it_reads_the_same_however_it_was_saved():
    plain = "FROM i\nRUN a \\\n b\nRUN <<EOF\nc\nEOF\nCOPY <<EOF /f\nd\nEOF\n"
    windows = "\ufeff# escape=`\n" + plain.replace("\\", "`").replace("RUN", "\nrun")
    assert steps(windows.replace("\n", "\r\n")) == steps(plain)


async def test_arguments_have_dockers_scope_and_precedence():
    environment, (early, _, _, late) = await resolved(
        "ARG OUTER=o HIDDEN=h\nFROM i\nRUN a\nARG OUTER A=default B=$IMAGE/b UNSET TARGETPLATFORM\n"
        "ENV A=env C=\"${UNSET:-c} $A\" D=${B#*/}\nENV E $A '$A'\nRUN b",
        {"IMAGE": "image"},
        A="given",
        http_proxy="p",
    )
    assert early.variables == (("http_proxy", "p"),)
    assert dict(late.variables) == {
        "OUTER": "o",
        "A": "given",
        "B": "image/b",
        "TARGETPLATFORM": "linux/arm64",
        "http_proxy": "p",
    }
    assert environment == {"IMAGE": "image", "A": "env", "C": "c given", "D": "b", "E": "env $A"}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("ENV A=" + "a" * 200 + "\nENV B=${A##" + "*a" * 12 + "b}", "too much time or memory"),
        ("ENV A=a\n" + "ENV A=$A$A$A$A\n" * 12, "more than it can hold"),
        ("ENV A=${NONE:?set it}", "NONE: set it"),
    ],
    ids=["pattern", "growth", "required"],
)
async def test_the_server_bounds_what_a_word_may_cost(lines, cause):
    scope, environment = Scope("\\", "amd64"), {}

    async def build():
        for line in lines.splitlines():
            step = await scope.resolve(Step("ENV", tuple(line[4:].split("=", 1))), environment)
            environment.update([step.arguments])

    with pytest.raises(BuildError, match=cause):
        await build()


@given(st.text(), st.sampled_from("\\`"))
def test_a_given_value_stays_text(text, escape):
    variables = Variables(escape)
    assert variables.value(variables.quoted(text)) == text


def test_only_the_stages_that_the_target_needs_are_built():
    text = (
        "ARG V=1\nFROM a:$V AS A\nRUN a\nFROM scratch AS unused\nONBUILD RUN x\n"
        "FROM a AS b\nCOPY --from=other:1 /x /x\nFROM c\nCOPY --from=b /y /y\nCOPY --from=2 /z /z"
    )
    assert [stage.image for stage in plan(text, {"V": "2"}).stages] == ["other:1", "a:2", "c"]
    assert steps(text) == [("COPY_FROM", "1", p, "", "", p) for p in ("/y", "/z")]
    assert [stage.image for stage in plan(text, {}, "B", "new").stages] == ["other:1", "new"]
    with pytest.raises(BuildError, match="the names are: a, unused, b"):
        plan(text, {}, "c")


def test_what_is_ignored_gets_a_warning():
    text = "FROM --platform=linux/amd64 i\nRUN --mount=type=cache,target=/c a\nHEALTHCHECK CMD a"
    warnings = plan(text, {"TYPO": "1"}).warnings
    assert [each[:7] for each in warnings] == ["line 2:", "line 3:", "no ARG "]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUNN a", "unknown instruction: RUNN"),
        ("ONBUILD FROM a", "ONBUILD takes one instruction"),
        ("RUN --mount=type=ssh b", "RUN --mount=type=ssh is not supported"),
        ("RUN --mount=type=secret b", "needs an id"),
        ("RUN --mount=type=bind b", "needs a target"),
        ("RUN --mount=target=/a,sorce=b c", "has no option 'sorce'"),
        ("RUN --network=none b", "RUN --network=none is not supported"),
        ("RUN <<EOF", "unterminated heredoc"),
        ("COPY --parents a b", "COPY --parents is not supported"),
        ("COPY --chmod=u+x a b", "in octal"),
        ("COPY a", "a source and a destination"),
        ("COPY $FROM_IMAGE b", r"\$FROM_IMAGE is needed before"),
        ("COPY --from=0 a b", "a stage above this one"),
        ("COPY http://a.test/b b", "use ADD"),
        ("ADD https://a.test/b.git#v1 b", "git repository"),
        ('ENV A="b', "double-quote"),
        ("SHELL bash", "needs a list"),
        ("FROM $NOTHING", "name is empty"),
        ("FROM a-$TARGETARCH", "--build-arg"),
    ],
)
def test_a_refusal_has_its_line_and_its_name(line, cause):
    with pytest.raises(BuildError, match=f"^line 3: .*{cause}"):
        plan(f"FROM image\n\n{line}", {})


INSTRUCTIONS = [
    *("FROM", "ARG", "ENV", "RUN", "COPY", "ADD", "CMD", "ENTRYPOINT", "SHELL", "USER"),
    *("WORKDIR", "HEALTHCHECK", "EOF", "ONBUILD"),
]
WORDS = [
    *("a", "AS", "0", "²", "A=b", "=", "$A", "${A", "${A:?}", "${A/b/c}", '"', "'", "\\", "[]"),
    *('["a"]', '[""]', "<<", "<<EOF", "<<-", "--from=a", "--from=", "--from=0", "--chmod=$A", "#!"),
    *("--mount=target=a", "--mount=from=a,dst=$A", "--mount=type=secret,id=a", "--mount="),
]
LINES = st.tuples(st.sampled_from(INSTRUCTIONS), st.lists(st.sampled_from(WORDS) | st.text()))


@given(st.lists(LINES, max_size=4))
def test_any_text_is_refused_or_gives_steps_that_the_server_takes(lines):
    text = "\n".join(["FROM a AS a", "FROM a", *(" ".join([name, *rest]) for name, rest in lines)])
    made = None
    with contextlib.suppress(BuildError):
        made = plan(text, {})
    for number, stage in enumerate(made.stages if made else ()):
        for step in stage.steps:
            assert step.label.startswith("line ")
            Step(step.kind, step.arguments, "key").check(number)
