package deploy

import (
	"errors"
	"io"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/firebreak-dev/firebreak/internal/install/installtest"
	"github.com/firebreak-dev/firebreak/internal/service"
)

const chart = "helm/firebreak"

var (
	least    = []string{"--values", "testdata/least.yaml"}
	most     = slices.Concat(least, []string{"--values", "testdata/most.yaml"})
	external = slices.Concat(least, []string{"--set", "etcd.external={192.0.2.11:2379,etcd.test:2379},hosts.enabled=false"})
)

// helm has none of the caller's environment, so it knows no cluster but one that env names.
func helm(t *testing.T, env []string, args ...string) (string, error) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), installtest.Tool(t, "helm/bin/helm"), args...)
	cmd.Env = append([]string{"HOME=" + t.TempDir()}, env...)
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// These have what the tests read of Kubernetes's objects.
type (
	object struct {
		Kind     string
		Metadata struct{ Name string }
		Data     map[string]string
		Spec     struct {
			Replicas       int
			UpdateStrategy struct{ Type string } `yaml:"updateStrategy"`
			Template       struct {
				Metadata struct{ Annotations map[string]string }
				Spec     podSpec
			}
		}
	}
	podSpec struct {
		SecurityContext struct {
			RunAsUser int `yaml:"runAsUser"`
			FSGroup   int `yaml:"fsGroup"`
		} `yaml:"securityContext"`
		InitContainers []container `yaml:"initContainers"`
		Containers     []container
		Volumes        []volume
	}
	container struct {
		Name            string
		Command         []string
		SecurityContext struct {
			Privileged   bool
			Capabilities struct{ Add []string }
		} `yaml:"securityContext"`
		Ports []struct {
			Name          string
			ContainerPort int `yaml:"containerPort"`
		}
		ReadinessProbe probe   `yaml:"readinessProbe"`
		LivenessProbe  probe   `yaml:"livenessProbe"`
		VolumeMounts   []mount `yaml:"volumeMounts"`
	}
	probe struct {
		HTTPGet struct{ Path, Port string } `yaml:"httpGet"`
	}
	mount struct {
		Name      string
		MountPath string `yaml:"mountPath"`
		ReadOnly  bool   `yaml:"readOnly"`
	}
	volume struct {
		Name      string
		ConfigMap struct{ Name string } `yaml:"configMap"`
		HostPath  struct{ Path string } `yaml:"hostPath"`
		Secret    struct {
			SecretName string `yaml:"secretName"`
			Items      []struct{ Key string }
		}
	}
)

// render returns the objects of a release "fb", by such as "Deployment/fb-monitor".
func render(t *testing.T, values ...string) map[string]object {
	t.Helper()
	text, err := helm(t, nil, append([]string{"template", "fb", chart}, values...)...)
	if err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	objects := map[string]object{}
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var o object
		if err := decoder.Decode(&o); errors.Is(err, io.EOF) {
			return objects
		} else if err != nil {
			t.Fatalf("%v in:\n%s", err, text)
		}
		objects[o.Kind+"/"+o.Metadata.Name] = o
	}
}

func configsOf(t *testing.T, objects map[string]object) map[string]service.Config {
	t.Helper()
	configs := map[string]service.Config{}
	for _, role := range roles {
		text := strings.ReplaceAll(objects["ConfigMap/fb-config"].Data[role+".yaml"], "@POD_IP@", "[2001:db8::7]")
		configs[role] = load(t, role, write(t, t.TempDir()+"/"+role+".yaml", text))
	}
	return configs
}

func TestHelmAcceptsTheChartAndEveryConfigurationInItLoads(t *testing.T) {
	for _, values := range [][]string{least, most, external} {
		if output, err := helm(t, nil, append([]string{"lint", "--strict", chart}, values...)...); err != nil {
			t.Errorf("%v: %v: %s", values, err, output)
		}
	}
	configs := configsOf(t, render(t, least...))
	equal(t, "members of etcd", len(configs["etcd"].EtcdMember.Peers), 3)
	equal(t, "the monitor's bucket", configs["monitor"].Storage.S3.Bucket, "firebreak")
	equal(t, "the proxy has storage", configs["proxy"].Storage != service.StorageConfig{}, false)
	equal(t, "a host has the database", configs["nodeagent"].Storage.HasPostgres(), false)

	configs = configsOf(t, render(t, most...))
	equal(t, "what is for all", configs["listener"].SpoolMiB, 64)
	equal(t, "a service's own, over that", configs["proxy"].SpoolMiB, 128)
	equal(t, "a large number", configs["nodeagent"].NodeAgent.MaxMemoryMiB, 4_000_000)
	equal(t, "the chart's key beside it", configs["nodeagent"].NodeAgent.FirstUID, 1_900_000_000)
	equal(t, "the console", configs["monitor"].Console.URL, "https://console.test")
	equal(t, "the listener's domain", configs["listener"].Listener.Network.Domain, "callbacks.test")

	objects := render(t, external...)
	equal(t, "the external etcd", strings.Join(configsOf(t, objects)["scheduler"].Etcd, " "), "192.0.2.11:2379 etcd.test:2379")
	equal(t, "what is turned off", objects["StatefulSet/fb-etcd"].Kind+objects["DaemonSet/fb-host"].Kind, "")
}

func TestTheChartRefusesBadValues(t *testing.T) {
	for value, want := range map[string]string{
		"image.repository=": "/image/repository", "etcd.replicas=2": "/etcd/replicas", "monitor.replica=3": "replica",
		"storage.postgres.url=postgres://user:password@db.test/db": "/storage/postgres/url", "hosts.dataDir=data": "/hosts/dataDir",
		"listener.network.domain=callbacks.test": "addresses is required",
	} {
		output, err := helm(t, nil, slices.Concat([]string{"template", "fb", chart, "--set", value}, least)...)
		equal(t, value+" fails", err != nil, true)
		contains(t, output, want)
	}
}

func TestPodsHaveOnlyTheKeysAndRightsThatTheyNeed(t *testing.T) {
	objects := render(t, most...)
	var holders, privileged []string
	for _, o := range objects {
		pod := o.Spec.Template.Spec
		for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
			if c.SecurityContext.Privileged {
				privileged = append(privileged, c.Name)
			}
			for _, v := range pod.Volumes {
				if v.Secret.SecretName == "firebreak-cluster" && slices.ContainsFunc(c.VolumeMounts, func(m mount) bool { return m.Name == v.Name }) {
					holders = append(holders, o.Metadata.Name+"/"+c.Name)
					whole := len(v.Secret.Items) == 0 || slices.ContainsFunc(v.Secret.Items, func(i struct{ Key string }) bool { return i.Key == "sealing.key" })
					equal(t, o.Metadata.Name+" has the sealing key", whole, o.Metadata.Name == "fb-scheduler")
				}
			}
		}
		if o.Kind == "Deployment" || o.Kind == "StatefulSet" {
			equal(t, "the budget of "+o.Metadata.Name, objects["PodDisruptionBudget/"+o.Metadata.Name].Kind, "PodDisruptionBudget")
		}
	}
	slices.Sort(holders)
	equal(t, "who mounts the CA's key", strings.Join(holders, " "), "fb-etcd/prepare fb-listener/prepare fb-monitor/prepare fb-scheduler/prepare")
	equal(t, "who is privileged", strings.Join(privileged, " "), "nodeagent")
}

func TestAnUpgradeReplacesOnlyWhatHasChangedAndNeverAHost(t *testing.T) {
	before, after := render(t, least...), render(t, slices.Concat(least, []string{"--set", "monitor.config.spool_mib=64"})...)
	for _, name := range []string{"Deployment/fb-monitor", "Deployment/fb-scheduler", "StatefulSet/fb-etcd"} {
		const key = "checksum/config"
		changed := before[name].Spec.Template.Metadata.Annotations[key] != after[name].Spec.Template.Metadata.Annotations[key]
		equal(t, name+" is replaced", changed, name == "Deployment/fb-monitor")
	}
	hosts := after["DaemonSet/fb-host"].Spec
	equal(t, "the hosts' strategy", hosts.UpdateStrategy.Type, "OnDelete")
	for _, c := range hosts.Template.Spec.Containers {
		equal(t, "a probe can restart the "+c.Name, c.LivenessProbe != probe{}, c.Name == "proxy")
	}
}
