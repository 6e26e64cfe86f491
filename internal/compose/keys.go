package compose

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// keys sort what a mapping may hold. The two maps go from a reason to its keys, with spaces between them.
type keys struct {
	honoured []string
	// A harmless key gets a notice, and a fatal one is an error, as is a key that is in none of the three.
	harmless, fatal map[string]string
}

const (
	noMeaning = "it means nothing to a replica"
	flatten   = "write the whole project to one file with `docker compose config`"
)

var topKeys = keys{
	honoured: []string{"services", "networks", "volumes", "configs", "secrets", "version", "name"},
	fatal:    map[string]string{flatten: "include", "only services become replicas": "models jobs"},
}

var serviceKeys = keys{
	honoured: strings.Fields(`image build platform profiles scale deploy command entrypoint user working_dir environment env_file depends_on
		healthcheck volumes tmpfs configs secrets ports expose networks network_mode links hostname container_name mem_limit cpus cpu_count`),
	harmless: map[string]string{
		"a command that ends is not started again": "restart",
		"`firebreak replica logs` has the output":  "logging",
		"the command gets no terminal":             "tty stdin_open",
		"the proxy answers every query":            "dns dns_opt dns_search domainname",
		"a replica is a whole VM, with its own kernel and limits": `cap_add cap_drop security_opt read_only init ulimits sysctls shm_size pids_limit
			oom_kill_disable oom_score_adj mem_reservation mem_swappiness memswap_limit cpu_percent cpu_shares cpu_quota cpu_period cpu_rt_period
			cpu_rt_runtime cpuset blkio_config cgroup cgroup_parent storage_opt isolation runtime userns_mode`,
		"a replica is destroyed, not stopped": "stop_signal stop_grace_period pre_stop",
		noMeaning:                             "labels label_file annotations attach develop pull_policy pull_refresh_after mac_address",
	},
	fatal: map[string]string{
		flatten:                                "extends",
		"a replica gets nothing of its host's": "privileged devices device_cgroup_rules gpus use_api_socket credential_spec",
		"replicas share no namespace and no disk":                "pid ipc uts volumes_from",
		"names are resolved by the proxy alone":                  "extra_hosts external_links",
		"its groups and its umask are those of the image's user": "group_add umask",
		"use seed, under compose.services":                       "pre_start post_start",
		"only images become replicas":                            "provider models",
	},
}

func reasonFor(reasons map[string]string, key string) string {
	for reason, names := range reasons {
		if slices.Contains(strings.Fields(names), key) {
			return reason
		}
	}
	return ""
}

// review names the keys that are not honoured.
func (t *translator) review(all fields, prefix string, known keys) {
	for _, f := range all {
		if slices.Contains(known.honoured, f.name) || strings.HasPrefix(f.name, "x-") {
			continue
		}
		harmless, fatal := reasonFor(known.harmless, f.name), reasonFor(known.fatal, f.name)
		switch {
		case harmless+fatal == "":
			t.fail(f.key, "unknown key %.80q", prefix+f.name)
		case asksNothing(f.value):
		case harmless != "":
			t.note(f.key, "%s%s is left out: %s", prefix, f.name, harmless)
		default:
			t.fail(f.key, "%s%s cannot be honoured: %s", prefix, f.name, fatal)
		}
	}
}

func asksNothing(value *yaml.Node) bool {
	if value == nil || value.Kind != yaml.ScalarNode {
		return value == nil || len(value.Content) == 0
	}
	return slices.Contains([]string{"", "false", "no"}, strings.ToLower(value.Value))
}
