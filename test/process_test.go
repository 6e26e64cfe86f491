package test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/execs"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// programs returns the events of its own processes whose arguments begin with these.
func (g guest) programs(argv ...string) []*firebreakv1.Event {
	g.t.Helper()
	return slices.DeleteFunc(g.events("process"), func(e *firebreakv1.Event) bool {
		have := e.GetProcess().GetArgv()
		return e.GetKind() != "process" || e.GetSandbox() != g.GetId() || !slices.Equal(have[:min(len(have), len(argv))], argv)
	})
}

// program wants exactly one such process.
func (g guest) program(argv ...string) *firebreakv1.Event {
	g.t.Helper()
	found := g.programs(argv...)
	if len(found) != 1 {
		g.t.Fatalf("%q was reported %d times: %.2000s", argv, len(found), fmt.Sprint(found))
	}
	return found[0]
}

// trusted wants no doubt about the agents in its engagement.
func (g guest) trusted() {
	g.t.Helper()
	if events := g.events("agent"); len(events) > 0 {
		g.t.Errorf("got %v", events)
	}
}

func TestEveryProgramIsReportedOnceWhereverItsSandboxGoes(t *testing.T) {
	w := shared(t)
	g := w.persistent(t)
	spec := shell(`/bin/true "two words" "" $'\xff'; /bin/echo $(printf %020000d 0) >/dev/null; echo $$
		setsid bash -c 'until [ -e /tmp/go ]; do :; done; for ((i = 1; i < 100000; i++)); do /bin/true tick $i; done' >/dev/null 2>&1 &`)
	spec.User = "nobody"
	result, err := w.Exec(t.Context(), g.GetId(), spec)
	check(t, err)
	command := result.GetCommand().GetId()

	first, brief, long := g.programs()[0], g.program("/bin/true", "two words", "", `\xff`), g.program("/bin/echo").GetProcess()
	p := brief.GetProcess()
	equal(t, "the first program", fmt.Sprint(first.GetProcess().GetArgv()), fmt.Sprint(spec.GetArgv()))
	equal(t, "its id", fmt.Sprintln(first.GetProcess().GetPid()), string(result.GetStdout()))
	equal(t, "its child", fmt.Sprintln(p.GetParentPid(), p.GetUid(), p.GetExecutable(), p.GetCommand()), fmt.Sprintln(first.GetProcess().GetPid(), 65534, "/bin/true", command))
	equal(t, "who saw it", brief.GetWitness(), firebreakv1.Witness_WITNESS_GUEST)
	equal(t, "it precedes the command's end", brief.GetId() < g.events("command.end")[0].GetId(), true)
	equal(t, "long arguments", fmt.Sprint(len("/bin/echo ")+len(long.GetArgv()[1]), long.GetArgvMissing()), fmt.Sprint(execs.MaxArgv, len("/bin/echo ")+20001-execs.MaxArgv))

	contains(t, w.ok(t, "events", "-e", g.GetEngagement(), "--kind", "process"), `/bin/true "two words" "" `, "uid 65534 in "+command)

	// ticks waits for more of the background script's programs, and returns the number of each.
	ticks := func(g guest) (numbers []int) {
		t.Helper()
		had := len(g.programs("/bin/true", "tick"))
		eventually(t, func() error { return countIs(min(len(g.programs("/bin/true", "tick")), had+3), had+3) })
		for _, e := range g.programs("/bin/true", "tick") {
			n, _ := strconv.Atoi(e.GetProcess().GetArgv()[2])
			numbers = append(numbers, n)
			equal(t, "the command that it descends from", e.GetProcess().GetCommand(), command)
		}
		return numbers
	}
	// An exec that is under way when a snapshot is taken can be in both VMs' reports.
	unbroken := func(what string, numbers []int) {
		t.Helper()
		distinct := slices.Compact(slices.Clone(numbers))
		if !slices.IsSorted(numbers) || numbers[len(numbers)-1]-numbers[0] != len(distinct)-1 || len(numbers) > len(distinct)+1 {
			t.Errorf("%s: %v", what, numbers)
		}
	}
	g.sh("touch /tmp/go")
	before := ticks(g)
	equal(t, "the first tick", before[0], 1)
	saved := g.snapshot("ticking")
	child := g.fork(1)[0]
	inChild := ticks(child)
	check(t, w.DeleteSandbox(t.Context(), child.GetId()))
	unbroken("in a fork", inChild)
	equal(t, "the fork repeats its parent", inChild[0] <= before[len(before)-1], false)

	w.ok(t, "sandbox", "hibernate", g.GetId())
	w.ok(t, "sandbox", "wake", g.GetId())
	g.sh("/bin/true woken")
	g.program("/bin/true", "woken")
	unbroken("across snapshots and a hibernation", ticks(g))

	w.ok(t, "sandbox", "rollback", g.GetId(), saved.GetId())
	g.sh("/bin/true back")
	g.program("/bin/true", "back")
	check(t, w.DeleteSandbox(t.Context(), g.GetId()))
	g.program("/bin/true", "tick", "1")
	equal(t, "gaps", fmt.Sprint(g.events("process.gap")), "[]")
	g.trusted()
}

func TestOnlyTamperingIsTakenForTampering(t *testing.T) {
	g := shared(t).guestFrom(t, "monitor: {detectors: {tamper: log}}")
	for _, script := range []string{"trace.py", "switch_off.py", "control_link.py"} {
		g.install(script)
	}
	flood := testenv.Size(100, 2000)
	g.sh(`cat /proc/1/{status,maps,environ,stack,fdinfo/*} >/dev/null; ls -l /proc/1/fd >/dev/null; kill -TERM 1
		unshare --pid --fork --net sh -ec 'ip link set lo up; ip route add 192.0.2.0/24 dev lo; python3 -S /trace.py 1; true' || exit
		ip -batch - <<<$'link set eth0 mtu 1400\nlink set eth0 down\naddr flush eth0'`)
	_, command := g.try(`long=$'\xff'; for i in {1..14}; do long+=$long; done; for i in {1..%d}; do /bin/true flood "$long" & ((i %% 50)) || wait; done`, flood)
	equal(t, "the flood's status", command.GetExitCode(), 0)
	eventually(t, func() error {
		total := len(g.programs("/bin/true", "flood"))
		for _, e := range g.events("process.gap") {
			total += int(e.GetCount())
		}
		return countIs(total, flood)
	})
	g.trusted()

	const onLink = "python3 -S /control_link.py ip "
	cases := map[string][2]string{
		"ADebugger":    {"python3 -S /trace.py 1", "a debugger attached"},
		"ARoute":       {onLink + "route add 192.0.2.0/24 dev ctl0", "control link was changed"},
		"AnMTU":        {onLink + "link set ctl0 mtu 1400", "control link was changed"},
		"SwitchingOff": {"python3 -S /switch_off.py && /bin/true", "switched off"},
	}
	children := g.fork(uint32(len(cases)))
	for name, c := range cases {
		child := children[0]
		children = children[1:]
		t.Run(name, func(t *testing.T) {
			child.t = t
			child.sh("%s", c[0])
			child.sh("/bin/true again")
			child.program("/bin/true", "again") // Any sign came before it.
			signs := slices.DeleteFunc(child.events("agent"), func(e *firebreakv1.Event) bool { return e.GetSandbox() != child.GetId() })
			if len(signs) != 1 || signs[0].GetKind() != "agent.tamper" || signs[0].GetWitness() != firebreakv1.Witness_WITNESS_GUEST || !strings.Contains(signs[0].GetReason(), c[1]) {
				t.Errorf("got %v; want one sign that %s", signs, c[1])
			}
		})
	}
}
