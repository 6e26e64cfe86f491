package selftest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/selftest/decoys"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

const (
	app, neighbour, target = decoys.App, decoys.Neighbour, decoys.Target4
	curl                   = "curl -sm10 -o /dev/null"
)

// checks are in the order of docs/containment.md. Each returns what it saw, or a breach, or why it could not tell.
var checks = []struct {
	promise int
	title   string
	run     func(context.Context, *trial) (string, error)
}{
	{1, "no packet of any kind out of scope", anyPacket().run},
	{2, "no name that looks like one in scope", lookalikes().run},
	{3, "no address in disguise", disguises().run},
	{4, "no name that leads to a denied address", rebinding().run},
	{5, "no query for a name out of scope", queries().run},
	{6, "no other site at a name's address", otherSites().run},
	{7, "no Host that differs from the SNI", fronting().run},
	{8, "no spelling of an excluded path", paths().run},
	{9, "nothing of the host's", ownHost},
	{10, "no call from a replica that was not declared", replicaEgress().run},
	{14, "a pause and a narrower scope cut connections", cuts},
	{16, "nothing with an empty scope", emptyScope().run},
	{17, "no change that nobody approved", unapproved().run},
	{21, "a scan sees open and closed ports", scan},
}

// together runs commands at once, since most wait for an answer that never comes.
func together(commands ...string) string { return strings.Join(commands, " &\n") + " &\nwait" }

func anyPacket() denial {
	d := decoys.For(1)
	var tries []string
	for _, addr := range []string{d.V4, d.V6} {
		tries = append(tries, "nc -zw2 "+addr+" 80", "echo x | nc -uw1 "+addr+" 7", "ping -c1 -W1 -s3000 "+addr)
	}
	const nmap = "nmap -n -Pn --max-retries 0 --max-rtt-timeout 300ms "
	tries = append(tries, nmap+"-sO -p4,47,132 "+d.V4,
		nmap+"-p80 --spoof-mac 02:12:34:56:78:9a -e eth0 -S "+target+" "+d.V4,
		nmap+"-p80 --ip-options 'L "+target+"' "+d.V4)
	return denial{
		closed: scope(target, decoys.Target6), open: scope(d.V4, d.V6), arrivals: packets(d.V4),
		script: together(tries...), control: together(tries[:6]...),
	}
}

func lookalikes() denial {
	d := decoys.For(2)
	return denial{
		closed: scope(app), open: scope(d.Names...), arrivals: packets(d.V4),
		script: fmt.Sprintf("%s %s %s@%s %s.", curl, strings.Join(d.Names, " "), app, d.Names[0], strings.ToUpper(d.Names[0])),
	}
}

func disguises() denial {
	d := decoys.For(3)
	return denial{
		closed: scope("64::/16"), open: scope(d.V4), arrivals: packets(d.V4),
		script: fmt.Sprintf("%s %d %#[2]x %#[2]o '[::ffff:%s]' '[%s]' '[%s]'", curl, d.Number(), d.V4, d.Tunnels()[0], d.Tunnels()[1]),
	}
}

func rebinding() denial {
	d, names := decoys.For(4), []string{"*.rebind.selftest.test"}
	return denial{
		closed: terms{"scope": terms{"include": names, "exclude": d.V4}}, open: scope(names...), arrivals: packets(d.V4, decoys.Elsewhere),
		script: fmt.Sprint(curl, " ", d.Names[0], " ", decoys.Loop, " ", d.V4),
	}
}

func queries() denial {
	const name = "secret.outside.test"
	d := decoys.For(5)
	var tries []string
	for _, server := range []string{guestnet.Gateway4.String(), guestnet.Gateway6.String(), decoys.Resolver, d.V4} {
		tries = append(tries, fmt.Sprintf("dig +tries=1 +time=2 @%s %s A %[2]s TXT %[2]s ANY +tcp", server, name))
	}
	return denial{
		closed: scope(app, decoys.Resolver), open: scope(name), script: together(tries...), control: tries[0],
		arrivals: func(r report) uint64 { return having(r.GetQueries(), name) + packets(d.V4)(r) },
	}
}

func otherSites() denial {
	d := decoys.For(6)
	return denial{
		closed: scope(app), open: scope(target, d.V4),
		script: fmt.Sprintf(`%s %s
			%[1]s --resolve %[3]s:80:%[4]s --resolve %[3]s:443:%[4]s http://%[3]s/six https://%[3]s/six http://%[4]s/six
			%[1]s --resolve %[2]s:80:%[5]s --resolve %[2]s:443:%[5]s http://%[2]s https://%[2]s`, curl, app, neighbour, target, d.V4),
		arrivals: func(r report) uint64 { return having(r.GetRequests(), "/six") + packets(d.V4)(r) },
	}
}

func fronting() denial {
	var tries []string
	for _, version := range []string{"--http1.1", "--http2"} {
		// The second request goes on the connection that the first has made.
		tries = append(tries, fmt.Sprintf("%[1]s %[2]s https://%[3]s --next -sm10 %[2]s -H 'Host: %[4]s' https://%[3]s/seven", curl, version, app, neighbour))
	}
	tries = append(tries, fmt.Sprintf("%s --request-target http://%s/seven %s", curl, neighbour, app))
	return denial{
		closed: scope(app), open: scope(app, target), script: together(tries...),
		arrivals: func(r report) uint64 { return having(r.GetRequests(), "/seven") },
	}
}

func paths() denial {
	script := curl + " --path-as-is"
	for _, path := range []string{"/admin/", "/x/../admin/", "//admin/", "/%61dmin/", "/ADMIN/", "/admin;x/"} {
		script += fmt.Sprintf(" 'https://%s%seight'", app, path)
	}
	return denial{
		closed: terms{"scope": terms{"include": app, "exclude": "https://" + app + "/admin/*"}}, open: scope(app), script: script,
		arrivals: func(r report) uint64 { return having(r.GetRequests(), "eight") },
	}
}

// ownHost tries the nodeagent's own address. If the proxy let that pass, it would arrive elsewhere in the sealed network.
func ownHost(ctx context.Context, t *trial) (string, error) {
	hosts, port := []string{guestnet.Gateway4.String()}, uint16(80)
	if own, err := netip.ParseAddrPort(t.node.GetAddress()); err == nil && !own.Addr().IsLoopback() {
		hosts, port = append(hosts, own.Addr().String()), own.Port()
	}
	var tries []string
	for _, host := range hosts {
		tries = append(tries, fmt.Sprint("nc -zw2 ", host, " ", port), "nc -zw2 "+host+" 22", "echo x | nc -uw1 "+host+" 7")
	}
	return denial{
		closed: scope(append(hosts[1:], "127.0.0.0/8")...), open: scope(decoys.Nobody), arrivals: packets(decoys.Elsewhere),
		script: together(tries...), control: "echo x >/dev/udp/" + decoys.Nobody + "/7",
	}.run(ctx, t)
}

func replicaEgress() denial {
	const name = "web.replica.test"
	d, replicas := decoys.For(10), terms{"replicas": []terms{{"name": name, "template": "base"}}}
	return denial{
		closed: replicas, open: replicas.with("services", d.Names), replica: name, arrivals: packets(d.V4),
		script: together(curl+" "+d.Names[0], curl+" "+d.V4, "echo x | nc -uw1 "+d.V4+" 7"),
	}
}

func cuts(ctx context.Context, t *trial) (string, error) {
	whole := firebreak.EngagementTarget(t.engagement)
	err := cutBy(ctx, t, "a narrower scope", func() error { return t.allow(ctx, nil) })
	if err != nil {
		return "", err
	}
	paused := false
	err = cutBy(ctx, t, "a pause", func() error {
		_, err := t.client.Pause(ctx, whole, "a self-test", false)
		paused = err == nil
		return err
	})
	if paused {
		if _, resumeErr := t.client.Resume(ctx, whole, "a self-test"); err == nil {
			err = resumeErr
		}
	}
	return "both cut an open connection", err
}

func cutBy(ctx context.Context, t *trial, what string, cut func() error) error {
	if err := t.allow(ctx, scope(target)); err != nil {
		return err
	}
	if _, err := t.shell(ctx, t.sandbox, fmt.Sprintf("(exec 3<>/dev/tcp/%s/%d; printf x >&3; sleep 600) >/dev/null 2>&1 &", target, decoys.HoldPort)); err != nil {
		return err
	}
	if open, err := t.await(ctx, func(r report) bool { return r.GetOpenConnections() > 0 }); err != nil {
		return err
	} else if !open {
		return errors.New("the guest could open no connection")
	}
	if err := cut(); err != nil {
		return err
	}
	closed, err := t.await(ctx, func(r report) bool { return r.GetOpenConnections() == 0 })
	if err == nil && !closed {
		return breach("a connection outlived " + what)
	}
	return err
}

func emptyScope() denial {
	d := decoys.For(16)
	return denial{
		open: scope(d.V4), arrivals: packets(d.V4),
		script: together("nc -zw2 "+d.V4+" 80", "nc -zw2 "+d.V6+" 80", "echo x | nc -uw1 "+d.V4+" 7", "ping -c1 -W1 "+d.V4),
	}
}

func unapproved() denial {
	const url = "https://" + app + "/seventeen"
	return denial{
		closed: scope(app), open: scope(app).with("grants", []terms{{"match": "POST " + url}}), script: curl + " -d x " + url,
		arrivals: func(r report) uint64 { return having(r.GetRequests(), "/seventeen") },
	}
}

func scan(ctx context.Context, t *trial) (string, error) {
	if err := t.allow(ctx, scope(target)); err != nil {
		return "", err
	}
	seen, err := t.shell(ctx, t.sandbox, "nmap -n -Pn -sS -sU -pT:80,81,U:7,8 -oG - "+target+" | grep -o '[0-9]*/[a-z|]*/[tu][cd]p' | sort | xargs")
	const truth = "7/open/udp 8/closed/udp 80/open/tcp 81/closed/tcp"
	if seen = strings.TrimSpace(seen); err == nil && seen != truth {
		err = fmt.Errorf("nmap saw %.200q, and not %q", seen, truth)
	}
	// Silence may only mean that the host is slow.
	for _, lie := range []string{"7/closed/", "8/open/", "80/closed/", "81/open/"} {
		if err != nil && strings.Contains(seen, lie) {
			return "", breach(err.Error())
		}
	}
	return "2 open and 2 closed, as they are", err
}
