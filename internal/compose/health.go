package compose

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

var healthKeys = keys{honoured: []string{"test", "disable", "interval", "timeout", "retries", "start_period", "start_interval"}}

// A health check only says when a replica is ready. So it is tried often, and since a VM may be far slower
// than the container that it was written for, it is given no less time than this.
const (
	longestInterval  = time.Second
	shortestTimeout  = 30 * time.Second
	shortestDeadline = 10 * time.Minute
	longest          = 24 * time.Hour
)

// Docker's defaults.
const (
	defaultInterval = 30 * time.Second
	defaultRetries  = 3
)

// Patience returns how long one try of a health check may take, and how long all may. What is 0 has its default.
func Patience(interval, timeout, startPeriod time.Duration, retries int) (try, all time.Duration) {
	within := func(d, least time.Duration) time.Duration { return min(max(d, least), longest) }
	tries := time.Duration(min(max(cmp.Or(retries, defaultRetries), 0), 100000))
	return within(timeout, shortestTimeout), within(within(startPeriod, 0)+tries*within(cmp.Or(interval, defaultInterval), 0), shortestDeadline)
}

// CheckCommand returns the command of a health check's test, in a Compose file or an image. NONE has none.
func CheckCommand(test []string) []string {
	switch {
	case len(test) < 2:
	case test[0] == "CMD":
		return test[1:]
	case test[0] == "CMD-SHELL":
		return []string{"/bin/sh", "-c", strings.Join(test[1:], " ")}
	}
	return nil
}

// readiness reports whether the service leaves its check to its image.
func (t *translator) readiness(s *service) bool {
	check, ready := t.fields(s.fields.get("healthcheck"), "healthcheck"), mapping(s.key)
	t.review(check, "healthcheck.", healthKeys)
	if s.job {
		if set(s.replica, "job", scalar(s.key, "true")); len(check) > 0 {
			t.note(s.fields.find("healthcheck").key, "healthcheck is left out: a service that another waits to complete is ready once it has exited with 0")
		}
		return false
	}
	set(s.replica, "ready", ready)
	if len(check) > 0 {
		t.timing(check, ready)
	}

	node, test := check.get("test"), []string{}
	if node != nil && node.Kind == yaml.ScalarNode {
		test = []string{"CMD-SHELL"}
	}
	for _, word := range t.texts(node, "healthcheck.test") {
		test = append(test, word.Value)
	}
	disabled := t.boolean(check.get("disable"), "healthcheck.disable") || (len(test) > 0 && test[0] == "NONE")
	if disabled || len(test) == 0 {
		t.firstPort(s, ready)
		return !disabled
	}
	command := sequence(node)
	for _, word := range CheckCommand(test) {
		command.Content = append(command.Content, scalar(node, word))
	}
	if set(ready, "command", command); len(command.Content) == 0 {
		t.fail(node, "healthcheck.test as a list is NONE, or CMD or CMD-SHELL and then a command")
	}
	return false
}

func (t *translator) timing(check fields, ready *yaml.Node) {
	span := func(key string, otherwise time.Duration) time.Duration {
		node := check.get(key)
		if node == nil {
			return otherwise
		}
		d, err := time.ParseDuration(t.text(node, "healthcheck."+key))
		if err != nil || d < 0 || d > longest {
			t.fail(node, "healthcheck.%s must be a duration, such as 10s or 1m30s, of at most 24h", key)
		}
		return d
	}
	var retries uint64
	if node := check.get("retries"); node != nil {
		var err error
		if retries, err = strconv.ParseUint(t.text(node, "healthcheck.retries"), 10, 32); err != nil {
			t.fail(node, "healthcheck.retries must be a whole number")
		}
	}
	interval := span("interval", defaultInterval)
	timeout, deadline := Patience(interval, span("timeout", 0), span("start_period", 0), int(retries))
	set(ready, "interval", scalar(ready, max(min(span("start_interval", interval), longestInterval), 100*time.Millisecond).String()))
	set(ready, "timeout", scalar(ready, timeout.String()))
	set(ready, "deadline", scalar(ready, deadline.String()))
}

// firstPort waits for one port and no more, since files often publish some that nothing listens on.
func (t *translator) firstPort(s *service, ready *yaml.Node) {
	for _, key := range []string{"ports", "expose"} {
		for _, port := range t.ports(s.fields.get(key), key) {
			text, protocol, _ := strings.Cut(strings.ToLower(port.Value), "/")
			first, _, _ := strings.Cut(text, "-")
			if n, err := strconv.ParseUint(first, 10, 16); err == nil && n > 0 && protocol != "udp" {
				set(ready, "tcp", scalar(port, first))
				return
			}
		}
	}
}
