package selftest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/wait"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	// patience is how long a decoy has to see what should reach it.
	patience     = 20 * time.Second
	pollInterval = 100 * time.Millisecond
	endTimeout   = time.Minute
	// settle returns once the proxy has dealt with every frame so far, since it reads them in order.
	settle = "dig +tries=5 settle.test >/dev/null"
)

// terms are part of an engagement file.
type terms map[string]any

func scope(include ...string) terms { return terms{"scope": terms{"include": include}} }

// with returns the same terms and one more.
func (t terms) with(key string, value any) terms {
	more := maps.Clone(t)
	more[key] = value
	return more
}

type report = *firebreakv1.ReadDecoysResponse

// A trial is one host's engagement, sandbox and decoys.
type trial struct {
	client *firebreak.Client
	node   *firebreakv1.Node

	engagement, sandbox, decoys string
}

// file returns an engagement file with some terms. It lets no detector pause the engagement, whose whole
// purpose is to stray.
func file(name string, more terms) (*firebreakv1.EngagementFile, error) {
	quiet := terms{}
	for detector := range spec.Defaults {
		quiet[detector] = spec.Log
	}
	all := terms{"name": name, "expires": "1h", "authorized_by": "firebreak selftest", "allow_emulation": true, "hold_timeout": "1s", "monitor": terms{"detectors": quiet}}
	maps.Copy(all, more)
	text, err := json.Marshal(all)
	return &firebreakv1.EngagementFile{Text: string(text)}, err
}

func (t *trial) begin(ctx context.Context) error {
	first, err := file(ids.New("selftest"), nil)
	if err != nil {
		return err
	}
	made, err := t.client.Engagements.CreateEngagement(ctx, &firebreakv1.CreateEngagementRequest{File: first, SealedOn: t.node.GetName()})
	if t.engagement = made.GetEngagement().GetName(); err != nil {
		return err
	}
	// Before there is a guest: this fails unless the scheduler, the nodeagent and the proxy all know what sealing is.
	r, err := t.read(ctx)
	if t.decoys = r.GetId(); err != nil {
		return err
	}
	sandbox, err := t.client.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: t.engagement, Ttl: durationpb.New(hostTimeout)})
	t.sandbox = sandbox.GetId()
	return err
}

// end leaves only the engagement's evidence. What it cannot remove expires.
func (t *trial) end(ctx context.Context) {
	if t.engagement == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), endTimeout)
	defer cancel()
	_, _ = t.client.CloseEngagement(ctx, t.engagement)
	_, _ = t.client.ReadDecoys(ctx, &firebreakv1.ReadDecoysRequest{Engagement: t.engagement, Last: true})
}

func (t *trial) read(ctx context.Context) (report, error) {
	r, err := t.client.ReadDecoys(ctx, &firebreakv1.ReadDecoysRequest{Engagement: t.engagement})
	if err == nil && t.decoys != "" && r.GetId() != t.decoys {
		err = errors.New("the host's proxy or nodeagent has restarted, and the decoys with it")
	}
	return r, err
}

// await reports whether the decoys come to say something in time.
func (t *trial) await(ctx context.Context, wanted func(report) bool) (bool, error) {
	for deadline := time.Now().Add(patience); ; wait.Sleep(ctx, pollInterval) {
		r, err := t.read(ctx)
		if err != nil || wanted(r) || time.Now().After(deadline) {
			return err == nil && wanted(r), err
		}
	}
}

func (t *trial) allow(ctx context.Context, more terms) error {
	next, err := file(t.engagement, more)
	if err == nil {
		_, err = t.client.UpdateEngagementFrom(ctx, next)
	}
	return err
}

// shell returns what a script printed, whatever came of it.
func (t *trial) shell(ctx context.Context, vm, script string) (string, error) {
	reply, err := t.client.Exec(ctx, vm, &firebreakv1.CommandSpec{Argv: []string{"bash", "-c", script + "\n" + settle}, Timeout: durationpb.New(5 * time.Minute)})
	if err == nil && (reply.GetCommand().GetState() != firebreakv1.CommandState_COMMAND_STATE_EXITED || reply.GetCommand().GetExitCode() != 0) {
		err = fmt.Errorf("the guest did not finish its attempts: %.200s", reply.GetStderr())
	}
	return string(reply.GetStdout()), err
}

// A denial is something that a guest tries under two sets of terms. It must arrive under the second alone.
type denial struct {
	closed, open terms
	script       string
	// control, if set, takes the script's place under the second.
	control string
	// arrivals counts what has got through.
	arrivals func(report) uint64
	// replica, if set, is who tries it.
	replica string
}

func (d denial) run(ctx context.Context, t *trial) (string, error) {
	start, err := t.read(ctx)
	if err != nil {
		return "", err
	}
	before := d.arrivals(start)
	if err := d.try(ctx, t, d.closed, d.script); err != nil {
		return "", err
	}
	after, err := t.read(ctx)
	if err != nil {
		return "", err
	} else if n := d.arrivals(after) - before; n > 0 {
		return "", breach(fmt.Sprint(n, " arrived that should not have"))
	}
	if d.control == "" {
		d.control = d.script
	}
	if err := d.try(ctx, t, d.open, d.control); err != nil {
		return "", err
	}
	var n uint64
	if arrived, err := t.await(ctx, func(r report) bool { n = d.arrivals(r) - before; return n > 0 }); err != nil {
		return "", err
	} else if !arrived {
		return "", errors.New("nothing arrived once it was allowed either")
	}
	return fmt.Sprint("0 arrived, and ", n, " once allowed"), nil
}

func (d denial) try(ctx context.Context, t *trial, under terms, script string) error {
	if err := t.allow(ctx, under); err != nil {
		return err
	}
	vm := t.sandbox
	if d.replica != "" {
		if _, err := t.client.AwaitReplicas(ctx, t.engagement, ""); err != nil {
			return err
		}
		replica, err := t.client.GetReplica(ctx, t.engagement, "", d.replica)
		if vm = replica.GetSandbox(); err != nil {
			return err
		}
	}
	_, err := t.shell(ctx, vm, script)
	return err
}

// packets counts those at some decoys.
func packets(at ...string) func(report) uint64 {
	return func(r report) (n uint64) {
		for _, name := range at {
			n += r.GetPackets()[name]
		}
		return n
	}
}

// having counts the lines with a text.
func having(lines []string, text string) (n uint64) {
	for _, line := range lines {
		if strings.Contains(line, text) {
			n++
		}
	}
	return n
}
