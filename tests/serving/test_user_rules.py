"""Users' routers and admission rules: one loader, only the past, and no way to break a count."""

import re
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from crowded import ROUND, Case, trace_of
from helpers import ROOT, TIMING

import kvsim
from kvsim.errors import PolicyError
from kvsim.policy import rule_views
from kvsim.serving.rules import watchdog

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = "--sessions", 6, "--timing", TIMING, "--capacity", 5000, "--replicas", 2, "--agents", 6, "--duration", 2000
CASE = Case(trace_of([(second, 0, 0, 0, "ab", 1, 3) for second in range(6)], 2), ROUND, capacity=20, replicas=2)
HOOKS = {"router": "route(request, replicas)", "admission": "choose(waiting, replica)"}


def written(tmp_path, kind, body):
    (tmp_path / "mine.py").write_text(f"def {HOOKS[kind]}:\n" + textwrap.indent(body, "    ") + "\n")
    return {kind: str(tmp_path / "mine.py")}


@pytest.mark.parametrize("kind", HOOKS)
def test_the_starter_runs_and_takes_its_parameter(cli, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    cli.output(f"new-{kind}", "mine")
    setting = re.search(r"mine.py:\w+=", (tmp_path / "mine.py").read_text())[0]
    rows = cli.json("simulate", *SMALL, f"--{kind}", f"mine.py,{setting}0")["results"]
    assert [row[kind] for row in rows] == ["mine.py", f"{setting}0"] and rows[0]["steps"] != rows[1]["steps"]
    assert "Choose from" in cli.error("simulate", *SMALL, f"--{kind}", "mine.py:nothing=1")


def test_a_copy_of_a_built_in_behaves_like_it(cli, tmp_path):
    (tmp_path / "copy_of.py").write_text((ROOT / "policies" / "routers" / "llm_d.py").read_text())
    ours, copy = cli.json("simulate", *SMALL, "--router", f"llm-d,{tmp_path / 'copy_of.py'}")["results"]
    assert ours["hit_tokens"] == copy["hit_tokens"] > 0


@pytest.mark.parametrize(
    ("kind", "body", "says"),
    [
        ("router", "pass\nreturn 2", "one of the 2 replicas"),
        ("router", "pass\nreturn -1", "one of the 2 replicas"),
        ("router", "pass\nreturn request", "one of the 2 replicas"),
        ("router", "pass\nreturn 1 / 0", "ZeroDivisionError"),
        ("router", "pass\nraise SystemExit", "SystemExit"),
        ("router", "pass\nreturn request.output_tokens", "hidden until then"),
        ("router", "pass\nreturn request.tool", "hidden until then"),
        ("router", "pass\nreturn request.column('cost')", "no column 'cost'"),
        ("router", "pass\nreplicas[0].available = 99", "not writable"),
        ("router", "pass\nreturn replicas[0].matched(None)", "expected a request of this simulation"),
        ("router", "pass\nreturn type(request).__new__(type(request)).blocks", "views come from the engine"),
        ("admission", "pass\nreturn None", "named no time"),
        ("admission", "pass\nreturn float('inf')", "named no time"),
        ("admission", "pass\nreturn float('nan')", "a waiting request"),
        ("admission", "pass\nreturn replica.now + 1", "100,000 times in a row"),
        ("admission", "pass\nreturn 0", "100,000 times in a row"),
        ("admission", "choose.first = getattr(choose, 'first', waiting[0])\nreturn choose.first", "a waiting request"),
        ("admission", "pass\nwhile True: pass", "without an answer"),
    ],
)
def test_a_fault_stops_the_run_at_the_user_s_line(tmp_path, monkeypatch, kind, body, says):
    monkeypatch.setattr(watchdog, "MAX_SECONDS_PER_CALL", 0.3)
    with pytest.raises(PolicyError, match=rf"(?s)mine.py failed in \w+\(\) at request \d+: .*{says}.*mine.py, line 3"):
        CASE.fast(**written(tmp_path, kind, body))


def test_changing_the_list_changes_no_count(tmp_path):
    assert (
        CASE.fast(**written(tmp_path, "admission", "first = waiting[0]\nwaiting.clear()\nreturn first")) == CASE.fast()
    )


def test_a_rule_that_shares_the_queue_may_not_shorten_it():
    class Popping(kvsim.Admission):
        shares_queue = True

        def choose(self, waiting, replica):
            return waiting.pop()

    with pytest.raises(PolicyError, match="changed the list of waiting requests"):
        CASE.fast(admission=Popping)


def test_the_watchdog_leaves_no_timer_behind_and_rules_still_work_in_a_thread():
    expected = CASE.fast(router="sticky")
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(CASE.fast, router="sticky").result() == expected


def test_the_simulator_s_views_have_exactly_the_members_of_the_protocols():
    views = {}

    def route(request, replicas):
        views[rule_views.EngineRequest] = request
        views[rule_views.Replicas] = replicas
        views[rule_views.ReplicaView] = replicas[0]
        views[rule_views.PerReplica] = replicas.load
        views[rule_views.PrefixRecord] = replicas[0].new_record()
        return 0

    def public_members(cls):
        return {name for name in vars(cls) if not name.startswith("_")}

    CASE.fast(router=route)
    assert len(views) == 5
    for protocol, view in views.items():
        assert public_members(type(view)) == public_members(protocol)


def test_a_file_of_the_wrong_kind_and_a_misspelt_hook_are_refused(tmp_path):
    with pytest.raises(PolicyError, match=r"no subclass of kvsim.Router, and no function route\(request, replicas\)"):
        CASE.fast(router=written(tmp_path, "admission", "pass")["admission"])

    class Misspelt(kvsim.Admission):
        def on_finsh(self, request, replica):
            pass

    with pytest.raises(PolicyError, match="Did you mean on_finish"):
        CASE.fast(admission=Misspelt)


def test_rules_hear_of_each_request_in_order_and_see_the_user_s_columns():
    heard = []

    class Listening(kvsim.Admission):
        def on_arrival(self, request, replica):
            heard.append(("arrival", request.hit_tokens, request.hint, request.column("cost"), replica.now))

        def on_start(self, request, replica):
            heard.append(("start", request.hit_tokens, request.finished, replica.running))

        def on_finish(self, request, replica):
            heard.append(("finish", request.output_tokens, request.end, replica.load))

    trace = trace_of([(0, 0, 0, 0, "ab", 1, 3)], 2).with_columns(hint=[7.0], cost=[float("nan")])
    Case(trace, ROUND, capacity=9).fast(admission=Listening)
    assert heard == [("arrival", None, 7, None, 0), ("start", 0, False, 1), ("finish", 3, 3, 0)]


def test_a_policy_s_fault_in_the_engine_names_its_line_and_a_preempted_request_hides_its_end():
    seen = []

    class Watching(kvsim.Policy):
        def on_release(self, request):
            seen.append((request.turn, request.output_tokens, request.hint))

    trace = trace_of([(0, 0, 0, 0, "a", 0, 5), (0, 0, 1, 0, "b", 0, 6)], 2).with_columns(hint=[1.0, 2.0])
    case = Case(trace, ROUND, capacity=5)
    case.fast(policy=Watching)
    assert seen == [(0, 3, None), (0, 5, 1.0), (1, 6, 2.0)]
    with pytest.raises(PolicyError, match=r"(?s)policy <lambda> failed in priority.*NaN.*test_user_rules.py, line"):
        case.fast(policy=lambda leaf: float("nan"), router="dynamo")
