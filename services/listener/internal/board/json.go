package board

import (
	"bytes"
	"fmt"
	"net/url"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

// Each field that a sandbox is shown is named here, so that none is added by a change to a proto.

const jsonType = "application/json"

type object = map[string]any

func encode(value any) []byte {
	var out bytes.Buffer
	_ = web.Encode(&out, value) // It has only text, numbers and times.
	return out.Bytes()
}

func (v visit) sendJSON(code int, value any) error { return v.send(code, jsonType, encode(value)) }

func messageJSON(m *firebreakv1.BoardMessage) object {
	author := object{"role": m.GetAuthor().GetRole()} // Which token posted is for the operators to know.
	if sandbox := m.GetAuthor().GetSandbox(); sandbox != "" {
		author["sandbox"], author["branch"] = sandbox, m.GetAuthor().GetBranch()
	}
	return object{
		"id": m.GetId(), "topic": m.GetTopic(), "time": m.GetTime().AsTime(), "author": author, "text": m.GetText(),
		"attachments": web.Each(m.GetAttachments(), func(a *firebreakv1.BoardAttachment) object {
			path := fmt.Sprintf("/messages/%d/attachments/%s", m.GetId(), url.PathEscape(a.GetName()))
			return object{"name": a.GetName(), "size": a.GetSize(), "sha256": a.GetSha256(), "path": path}
		}),
	}
}

func pageJSON(page *firebreakv1.ReadMessagesResponse) object {
	return object{"messages": web.Each(page.GetMessages(), messageJSON), "cursor": page.GetCursor(), "more": page.GetMore()}
}

func topicJSON(t *firebreakv1.BoardTopic) object {
	return object{"name": t.GetName(), "message_count": t.GetMessageCount(), "last_id": t.GetLastId(), "last_time": t.GetLastTime().AsTime()}
}
