package deploy

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/install/installtest"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const (
	domain     = ".default.svc.cluster.test"
	engagement = "name: shop\nexpires: 1h\nallow_emulation: true\nscope: {include: [198.51.100.2]}\n"
)

// A kubelet stands in for Kubernetes, which cannot run here. It gives each pod an address in a lab, and runs
// the real containers' commands with their users, capabilities and volumes. A Service is a name for its pods.
type kubelet struct {
	t       *testing.T
	lab     *lab.Lab
	root    *installtest.Root
	objects map[string]object
	// dir has each Secret, and what pods keep on their nodes.
	dir  string
	pods int
}

type pod struct {
	*kubelet
	*lab.Node
	name, address string
	spec          podSpec
	volumes       map[string]string
	running       map[string]*process
}

// newPod makes one of a workload's. A name that was used before has its volume claim again.
func (k *kubelet) newPod(workload, name string) *pod {
	t := k.t
	k.pods++
	p := &pod{kubelet: k, name: name, address: fmt.Sprint("192.0.2.", 100+k.pods), spec: k.objects[workload].Spec.Template.Spec, running: map[string]*process{}}
	var err error
	p.Node, err = k.lab.AddNode(p.address)
	check(t, err)
	p.volumes = map[string]string{"state": filepath.Join(k.dir, "claims", name)}
	for _, v := range p.spec.Volumes {
		dir := t.TempDir()
		switch {
		case v.HostPath.Path != "":
			dir = filepath.Join(k.dir, "node", v.HostPath.Path)
		case v.ConfigMap.Name != "":
			for file, text := range k.objects["ConfigMap/"+v.ConfigMap.Name].Data {
				write(t, filepath.Join(dir, file), text)
			}
		case v.Secret.SecretName != "":
			check(t, os.CopyFS(dir, os.DirFS(filepath.Join(k.dir, v.Secret.SecretName))))
			files, _ := os.ReadDir(dir)
			for _, file := range files {
				if len(v.Secret.Items) > 0 && !slices.Contains(v.Secret.Items, struct{ Key string }{file.Name()}) {
					check(t, os.Remove(filepath.Join(dir, file.Name())))
				}
			}
		}
		p.volumes[v.Name] = dir
	}
	for _, dir := range p.volumes {
		check(t, os.MkdirAll(dir, 0o755))
		if group := p.spec.SecurityContext.FSGroup; group != 0 {
			check(t, errors.Join(os.Chown(dir, 0, group), os.Chmod(dir, 0o770|fs.ModeSetgid)))
		}
	}
	return p
}

// confined returns the start of a command that runs as a user, with no capabilities but those named.
func confined(user string, capabilities []string, ambient bool) []string {
	set := "-all"
	for _, name := range capabilities {
		set += ",+" + strings.TrimPrefix(strings.ToLower(name), "cap_")
	}
	argv := []string{"setpriv", "--reuid", user, "--regid", user, "--clear-groups", "--no-new-privs", "--bounding-set", set}
	if ambient {
		argv = append(argv, "--inh-caps", set, "--ambient-caps", set)
	}
	return argv
}

func (p *pod) command(c container, command ...string) *exec.Cmd {
	mounts := installtest.Mounts{
		"/usr/bin/firebreak": testenv.Prefix().Program(), "/usr/share/firebreak": installtest.Checkout("share/firebreak"),
		"/etc/resolv.conf": p.dir + "/resolv.conf",
	}
	readOnly := "/"
	for _, m := range c.VolumeMounts {
		if mounts[m.MountPath] = p.volumes[m.Name]; m.ReadOnly {
			readOnly += " " + m.MountPath
		}
	}
	argv := []string{"sh", "-ec", `for dir in $0; do mount -o remount,bind,ro $dir; done; exec "$@"`, readOnly}
	if !c.SecurityContext.Privileged {
		argv = append(argv, confined(strconv.Itoa(p.spec.SecurityContext.RunAsUser), c.SecurityContext.Capabilities.Add, false)...)
	}
	for _, word := range command {
		argv = append(argv, strings.ReplaceAll(word, "$(POD_NAME)", p.name))
	}
	cmd := p.root.Command(p.t.Context(), mounts, argv...)
	cmd.Env = append(cmd.Env, "POD_NAME="+p.name, "POD_NAMESPACE=default", "POD_IP="+p.address)
	return cmd
}

func (p *pod) run(c container) *process {
	p.running[c.Name] = start(p.t, p.name+"/"+c.Name, p.command(c, c.Command...), p.Do)
	return p.running[c.Name]
}

// begin runs the init container, unless that was started, and then the others. Only the long run has a
// nodeagent, which boots a guest.
func (p *pod) begin() *pod {
	prepare := p.running["prepare"]
	if prepare == nil {
		prepare = p.run(p.spec.InitContainers[0])
	}
	testenv.Eventually(p.t, func() error { return expect(prepare.hasEnded(), "%s is not prepared", p.name) })
	check(p.t, expect(prepare.cmd.ProcessState.Success(), "preparing %s failed", p.name))
	for _, c := range p.spec.Containers {
		if c.Name != "nodeagent" || testenv.Long() {
			p.run(c)
		}
	}
	return p
}

func expect(holds bool, format string, args ...any) error {
	if holds {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// get succeeds if a probe would.
func get(t *testing.T, from *lab.Node, url string) error {
	client := &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DialContext: storetest.Site{Namespace: from.Namespace}.DialContext, DisableKeepAlives: true}}
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	check(t, err)
	reply, err := client.Do(req)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(reply.Body)
	return expect(reply.StatusCode == http.StatusOK, "%s: %s: %s", url, reply.Status, body)
}

// await waits until the probes pass, and starts again what ends meanwhile.
func (p *pod) await() {
	for _, c := range p.spec.Containers {
		for _, port := range c.Ports {
			for _, probe := range []probe{c.ReadinessProbe, c.LivenessProbe} {
				if probe.HTTPGet.Port != port.Name || p.running[c.Name] == nil {
					continue
				}
				testenv.Eventually(p.t, func() error {
					if p.running[c.Name].hasEnded() {
						time.Sleep(time.Second)
						p.run(c)
					}
					return get(p.t, p.lab.Host, "http://"+net.JoinHostPort(p.address, strconv.Itoa(port.ContainerPort))+probe.HTTPGet.Path)
				})
			}
		}
	}
}

func (p *pod) delete() {
	for _, running := range p.running {
		running.stop(syscall.SIGTERM)
	}
}

func (p *pod) answerTo(name string) *pod {
	check(p.t, p.lab.Resolver.Set(name+domain, "A "+p.address))
	return p
}

// startStorage makes the Secrets that the chart's defaults name, and returns the values for real servers.
func (k *kubelet) startStorage() []string {
	t := k.t
	node, err := k.lab.AddNode("192.0.2.90")
	check(t, err)
	site := storetest.Site{Namespace: node.Namespace, Addr: "192.0.2.90"}
	postgres, err := storetest.StartPostgres(t.Context(), site)
	check(t, err)
	t.Cleanup(postgres.Close)
	s3, err := storetest.StartS3(t.Context(), site)
	check(t, err)
	t.Cleanup(s3.Close)
	database, errDatabase := postgres.ConfigIn(k.dir+"/firebreak-monitor", "firebreak")
	bucket, errBucket := s3.ConfigIn(k.dir + "/firebreak-monitor")
	_, errListener := postgres.ConfigIn(k.dir+"/firebreak-listener", "firebreak")
	_, errOthers := s3.ConfigIn(k.dir + "/firebreak-s3")
	check(t, errors.Join(errDatabase, errBucket, errListener, errOthers))
	return []string{"--set", strings.Join([]string{
		"storage.postgres.url=" + database.URL, "storage.postgres.password_file=secrets/" + database.PasswordFile, "storage.postgres.ca_file=secrets/" + database.CAFile,
		"storage.s3.endpoint=" + bucket.Endpoint, "storage.s3.credentials_file=secrets/" + bucket.CredentialsFile, "storage.s3.ca_file=secrets/" + bucket.CAFile,
	}, ",")}
}

func newLab(t *testing.T) *lab.Lab {
	testenv.NeedRoot(t)
	l, err := lab.New()
	check(t, err)
	t.Cleanup(l.Close)
	shop, err := l.AddNode("198.51.100.2")
	check(t, err)
	check(t, shop.ServeHTTP(80, "Welcome to the shop"))
	return l
}

func TestTheChartsPodsFormAClusterAndComeBackAtOtherAddresses(t *testing.T) {
	k := &kubelet{t: t, lab: newLab(t), root: installtest.OfThisMachine(t), dir: t.TempDir()}
	secrets := k.dir + "/firebreak-cluster"
	write(t, k.dir+"/resolv.conf", "nameserver "+lab.ResolverAddr+"\n")
	write(t, k.dir+"/firebreak-proxy/upstream", "user:password")
	check(t, exec.CommandContext(t.Context(), testenv.Prefix().Program(), "cluster", "init", secrets).Run())
	k.objects = render(t, slices.Concat(least, k.startStorage(), []string{"--set", "clusterDomain=cluster.test,proxy.secret=firebreak-proxy," +
		"scheduler.config.scheduler.allow_emulation=true,nodeagent.config.nodeagent.driver=" + testenv.Driver()})...)

	member := func(i int) *pod {
		name := fmt.Sprint("fb-etcd-", i)
		return k.newPod("StatefulSet/fb-etcd", name).answerTo(name + ".fb-etcd").begin()
	}
	generation := 0
	deploy := func(name string) *pod {
		generation++
		p := k.newPod("Deployment/"+name, fmt.Sprint(name, "-", generation)).begin()
		p.await()
		return p.answerTo(name)
	}
	members := []*pod{member(0), member(1), member(2)}
	for _, p := range members {
		p.await()
	}
	monitor, scheduler, listener := deploy("fb-monitor"), deploy("fb-scheduler"), deploy("fb-listener")

	token, err := os.ReadFile(secrets + "/bootstrap.token")
	check(t, err)
	// As through kubectl port-forward.
	cli := func(args ...string) (output string) {
		t.Helper()
		testenv.Eventually(t, func() error {
			cmd := exec.CommandContext(t.Context(), testenv.Prefix().Program(), args...)
			cmd.Env = []string{"HOME=" + k.dir, "FIREBREAK_ADDR=localhost:7443", "FIREBREAK_CA=" + secrets + "/ca.pem", "FIREBREAK_TOKEN=" + strings.TrimSpace(string(token))}
			text, err := scheduler.Output(cmd)
			output = strings.TrimSpace(string(text))
			return err
		})
		return output
	}
	cli("engagement", "create", "-f", write(t, k.dir+"/shop.yaml", engagement))
	cli("board", "post", "-e", "shop", "notes", "kept in PostgreSQL")
	key := cli("evidence", "key")

	host := k.newPod("DaemonSet/fb-host", "fb-host-1")
	prepare := host.run(host.spec.InitContainers[0])
	prepare.says(t, "firebreak node join")
	_, hint, _ := strings.Cut(prepare.output(), " -c prepare -- ")
	join := host.command(host.spec.InitContainers[0], strings.Fields(hint)...)
	join.Stdin = strings.NewReader(cli("node", "token", "host1"))
	_, err = host.Output(join)
	check(t, err)
	host.begin().await()
	status := testenv.ProcStatus(t, fmt.Sprint("/proc/", host.running["proxy"].cmd.Process.Pid))
	equal(t, "the proxy's user and capabilities", strings.Fields(status["Uid"])[0]+" "+status["CapPrm"], "1899999999 0000000000002000")

	// Every pod is replaced, as an upgrade would do it.
	for i, old := range members {
		old.delete()
		member(i).await()
	}
	for name, old := range map[string]**pod{"fb-monitor": &monitor, "fb-scheduler": &scheduler, "fb-listener": &listener} {
		next := deploy(name)
		(*old).delete()
		*old = next
	}
	host.delete()
	host = k.newPod("DaemonSet/fb-host", "fb-host-2")
	host.begin().await()
	equal(t, "what the host's second pod waited for", host.running["prepare"].output(), "")
	upstream, err := os.ReadFile(host.volumes["proxy"] + "/secrets/upstream")
	equal(t, "the proxy's secret", cmp.Or(string(upstream), fmt.Sprint(err)), "user:password")

	contains(t, cli("board", "read", "-e", "shop"), "kept in PostgreSQL")
	if testenv.Long() {
		contains(t, cli("sandbox", "exec", cli("sandbox", "create", "-e", "shop"), "--", "curl", "-sS", "198.51.100.2"), "Welcome to the shop")
	}
	equal(t, "the signing key", cli("evidence", "key"), key)
	cli("engagement", "close", "shop")
	cli("evidence", "export", "-e", "shop", "-o", k.dir+"/shop.bundle")
	cli("evidence", "verify", k.dir+"/shop.bundle", "--key", write(t, k.dir+"/key", key+"\n"))
	host.delete()
}
