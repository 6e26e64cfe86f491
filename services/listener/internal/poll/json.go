package poll

import (
	"unicode/utf8"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

type object = map[string]any

func nameJSON(n *firebreakv1.CallbackName) object {
	o := object{"id": n.GetId(), "host": n.GetHost()}
	if n.GetPublicHost() != "" {
		o["public_host"] = n.GetPublicHost()
	}
	if lease := n.GetLease(); lease != nil {
		o["port"], o["port_is_public"], o["lease_expires"] = lease.GetPort(), lease.GetPublic(), lease.GetExpireTime().AsTime()
	}
	return o
}

func callbackJSON(c *firebreakv1.Callback) object {
	o := object{
		"id": c.GetId(), "time": c.GetTime().AsTime(), "protocol": c.GetProtocol(), "name": c.GetName(), "host": c.GetHost(), "port": c.GetPort(),
		"source": c.GetSource(), "summary": c.GetSummary(), "request_size": c.GetRequestSize(),
	}
	for key, text := range map[string]string{"branch": c.GetBranch(), "connection": c.GetConnection(), "query_type": c.GetQueryType(), "mail_from": c.GetMailFrom()} {
		if text != "" {
			o[key] = text
		}
	}
	if len(c.GetServing()) > 0 {
		o["serving"] = c.GetServing()
	}
	// Text is given as it is, and anything else under another key, as the CLI does.
	for key, data := range map[string][]byte{"request": c.GetRequest(), "response": c.GetResponse()} {
		if utf8.Valid(data) {
			o[key] = string(data)
		} else {
			o[key+"_base64"] = data
		}
	}
	return o
}
