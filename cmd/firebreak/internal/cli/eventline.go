package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func eventLine(e *firebreakv1.Event) string {
	var parts []string
	switch detail := e.GetDetail().(type) {
	case *firebreakv1.Event_Flow:
		parts = flowParts(e, detail.Flow)
	case *firebreakv1.Event_Dns:
		d := detail.Dns
		parts = []string{e.GetVerdict(), d.GetType(), e.GetDestination(), labelled("at", d.GetServer()), d.GetRcode(), strings.Join(d.GetAnswers(), ", ")}
	case *firebreakv1.Event_Command:
		parts = commandParts(e, detail.Command)
	case *firebreakv1.Event_Process:
		parts = processParts(detail.Process)
	case *firebreakv1.Event_File:
		parts = []string{detail.File.GetPath(), detail.File.GetName(), labelled("to", detail.File.GetDestination())}
		if sum := detail.File.GetSha256(); sum != "" {
			parts = append(parts, counted(detail.File.GetSize(), "byte"), fmt.Sprintf("sha256 %.12s", sum))
		}
	case *firebreakv1.Event_Vm:
		vm := detail.Vm
		parts = []string{
			labelled("from", cmp.Or(vm.GetSnapshot(), vm.GetTemplate())), labelled("on", vm.GetNode()), vm.GetDriver(), vm.GetIsolation(),
			labelled("lineage", strings.Join(vm.GetLineage(), " > ")), labelled("as", vm.GetIdentity()), labelled("image", fmt.Sprintf("%.12s", vm.GetImage())),
		}
	case *firebreakv1.Event_Snapshot:
		parts = []string{detail.Snapshot.GetId(), detail.Snapshot.GetName(), labelled("on", detail.Snapshot.GetNode())}
		for _, from := range slices.Sorted(maps.Keys(detail.Snapshot.GetReceived())) {
			parts = append(parts, fmt.Sprintf("[%s from %s]", counted(detail.Snapshot.GetReceived()[from], "byte"), from))
		}
	case *firebreakv1.Event_Port:
		parts = append([]string{detail.Port.GetId(), fmt.Sprint("port ", detail.Port.GetPort())}, bodyParts(e)...)
	case *firebreakv1.Event_Exchange:
		parts = exchangeParts(e, detail.Exchange)
	case *firebreakv1.Event_Board:
		if parts = []string{e.GetVerdict(), labelled("by", e.GetActor())}; detail.Board.GetId() > 0 {
			parts = append(append(parts, fmt.Sprintf("#%d in %s", detail.Board.GetId(), detail.Board.GetTopic())), bodyParts(e)...)
		}
	case *firebreakv1.Event_Trajectory:
		parts = trajectoryParts(e, detail.Trajectory)
	case *firebreakv1.Event_Tls:
		parts = tlsParts(e, detail.Tls)
	case *firebreakv1.Event_Callback:
		parts = callbackParts(e, detail.Callback)
	case *firebreakv1.Event_Redaction:
		parts = redactionParts(e, detail.Redaction)
	case *firebreakv1.Event_Hold:
		parts = holdParts(e, detail.Hold)
	case *firebreakv1.Event_Call:
		parts = callParts(e, detail.Call)
	case *firebreakv1.Event_Alert:
		parts = []string{detail.Alert.GetDetector(), detail.Alert.GetAction(), labelled("on events", strings.Trim(fmt.Sprint(detail.Alert.GetEvidence()), "[]"))}
	default:
		if e.GetKind() == "capture" {
			parts = bodyParts(e)
		} else if e.GetPolicyVersion() > 0 {
			parts = []string{fmt.Sprint("version ", e.GetPolicyVersion())}
		}
	}
	if e.GetCount() > 1 {
		parts = append(parts, fmt.Sprintf("x%d", e.GetCount()))
	}
	if e.GetChannel() != "" {
		parts = append(parts, labelled("from", e.GetReplica()), labelled("serving", strings.Join(e.GetServing(), ", ")))
	}
	if e.GetReason() != "" {
		parts = append(parts, "("+e.GetReason()+")")
	}
	return fmt.Sprintf("%5d %s %-19s %-17s %s", e.GetId(), e.GetTime().AsTime().Format("2006-01-02T15:04:05.000Z"), e.GetSandbox(), e.GetKind(), joinParts(parts))
}

func flowParts(e *firebreakv1.Event, f *firebreakv1.FlowDetail) []string {
	parts := []string{cmp.Or(f.GetOutcome(), e.GetVerdict()), f.GetProtocol(), e.GetDestination(),
		labelled("ports", fmt.Sprintf("%.80s", f.GetPorts())), labelled("as", strings.Join(f.GetNames(), ", "))}
	if f.GetBytesSent()+f.GetBytesReceived() > 0 {
		parts = append(parts, fmt.Sprintf("sent %s, received %d", counted(f.GetBytesSent(), "byte"), f.GetBytesReceived()))
	}
	return parts
}

func commandParts(e *firebreakv1.Event, c *firebreakv1.CommandDetail) []string {
	parts := append(spelled(c.GetArgv()), word(c.GetState()))
	if size := c.GetTerminal(); size != nil {
		parts = append(parts, fmt.Sprintf("[terminal %dx%d]", size.GetColumns(), size.GetRows()))
	}
	if c.GetState() == firebreakv1.CommandState_COMMAND_STATE_EXITED {
		parts = append(parts, fmt.Sprint(c.GetExitCode()))
	} else if c.GetSignal() != 0 {
		parts = append(parts, fmt.Sprint(c.GetSignal()))
	}
	return append(parts, bodyParts(e)...)
}

func processParts(p *firebreakv1.ProcessDetail) []string {
	parts := spelled(p.GetArgv())
	if p.GetArgvMissing() > 0 {
		parts = append(parts, fmt.Sprintf("[%s more]", counted(uint64(p.GetArgvMissing()), "byte")))
	}
	about := fmt.Sprintf("%s pid %d parent %d uid %d", p.GetExecutable(), p.GetPid(), p.GetParentPid(), p.GetUid())
	return append(parts, "["+joinParts([]string{about, labelled("in", p.GetCommand())})+"]")
}

func bodyParts(e *firebreakv1.Event) (parts []string) {
	for _, body := range e.GetBodies() {
		if body.GetRemoved() {
			parts = append(parts, fmt.Sprintf("[%s: %s, removed]", body.GetName(), counted(body.GetSize(), "byte")))
		} else if !strings.HasSuffix(body.GetName(), "_head") {
			parts = append(parts, fmt.Sprintf("[%s: %s]", body.GetName(), counted(body.GetSize(), "byte")))
		}
	}
	return parts
}

func exchangeParts(e *firebreakv1.Event, x *firebreakv1.ExchangeDetail) []string {
	parts := []string{e.GetVerdict(), e.GetChannel(), brief(cmp.Or(x.GetMethod(), x.GetVersion())), brief(cmp.Or(x.GetUrl(), e.GetDestination()))}
	if x.GetStatus() != 0 {
		parts = append(parts, fmt.Sprint(x.GetStatus()))
	}
	if x.GetDurationMicros() != 0 {
		parts = append(parts, fmt.Sprintf("in %.1fms", float64(x.GetDurationMicros())/1000))
	}
	return append(append(parts, bodyParts(e)...),
		x.GetHold(), x.GetGrant(), labelled("with", strings.Join(x.GetCredentials(), ", ")), labelled("failed:", x.GetFailure()))
}

func tlsParts(e *firebreakv1.Event, t *firebreakv1.TLSDetail) []string {
	parts := []string{
		e.GetVerdict(), e.GetDestination(), labelled("as", brief(t.GetServerName())), t.GetVersion(), brief(t.GetProtocol()),
		labelled("issuer", brief(t.GetIssuer())), labelled("sha256", fmt.Sprintf("%.12s", t.GetSha256())), labelled("with", t.GetCredential()),
	}
	if t.GetPinned() {
		parts = append(parts, "pinned")
	}
	return append(parts, labelled("bad certificate:", t.GetProblem()))
}

func holdParts(e *firebreakv1.Event, h *firebreakv1.HoldDetail) []string {
	parts := []string{h.GetId(), e.GetVerdict(), labelled("by", e.GetActor()), brief(h.GetMethod()), brief(h.GetUrl()), h.GetGrant()}
	if h.GetMatch() != "" {
		parts = append(parts, "for "+brief(h.GetMatch()))
	}
	if h.GetCount() > 0 {
		parts = append(parts, counted(h.GetCount(), "request"))
	}
	if h.GetExpireTime() != nil {
		parts = append(parts, "until "+when(h.GetExpireTime()))
	}
	return parts
}

func callParts(e *firebreakv1.Event, c *firebreakv1.CallDetail) []string {
	if c.GetCode() != "" {
		return []string{c.GetId(), c.GetMethod(), c.GetCode(), c.GetReply()}
	}
	return []string{
		c.GetId(), c.GetMethod(), c.GetRequest(), "by", word(c.GetRole()), e.GetActor(), c.GetSubject(), labelled("in", c.GetTenant()), labelled("from", c.GetClient()),
	}
}

func callbackParts(e *firebreakv1.Event, c *firebreakv1.CallbackDetail) []string {
	parts := []string{c.GetProtocol(), labelled("from", c.GetSource()), e.GetDestination(), c.GetSummary(), c.GetConnection(), labelled("by", e.GetActor())}
	return append(parts, bodyParts(e)...)
}

func redactionParts(e *firebreakv1.Event, d *firebreakv1.RedactionDetail) []string {
	var spans []string
	for _, span := range d.GetSpans() {
		spans = append(spans, strings.TrimSuffix(fmt.Sprint(span.GetFirst(), "-", span.GetLast()), fmt.Sprint("-", span.GetFirst())))
	}
	where := "of events"
	if d.GetLate() {
		where = "of late events"
	}
	return []string{bodies(d.GetBodies()), where, brief(strings.Join(spans, ",")), labelled("by", e.GetActor())}
}

func trajectoryParts(e *firebreakv1.Event, d *firebreakv1.TrajectoryDetail) []string {
	parts := []string{cmp.Or(d.GetApi(), d.GetSource()), d.GetModel(), d.GetConversation()}
	if d.GetInputTokens() > 0 || d.GetOutputTokens() > 0 {
		parts = append(parts, fmt.Sprintf("%s in (%d cached), %d out", counted(d.GetInputTokens(), "token"), d.GetCachedTokens(), d.GetOutputTokens()))
	}
	parts = append(parts, markIf(d.GetEstimated(), "estimated"), markIf(d.GetRewritten(), "history rewritten"),
		markIf(slices.ContainsFunc(e.GetBodies(), (*firebreakv1.Body).GetRemoved), "steps removed"))
	return append(parts, labelled("incomplete:", d.GetIncomplete()))
}
