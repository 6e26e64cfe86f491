package template

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/trust"
)

// MaxConfigBytes bounds a template's configuration, of which each of its VMs' claims has a copy.
const MaxConfigBytes = 64 << 10

// Check refuses a configuration with which no command could start.
func Check(config *firebreakv1.ImageConfig) error {
	if size := proto.Size(config); size > MaxConfigBytes {
		return status.Errorf(codes.InvalidArgument, "the image's environment and command come to %d bytes, and the limit is %d", size, MaxConfigBytes)
	}
	texts := append(Main(config), config.GetUser(), config.GetDirectory())
	for name, value := range config.GetEnv() {
		if name == "" || strings.Contains(name, "=") {
			return status.Errorf(codes.InvalidArgument, "%.64q cannot be a variable's name", name)
		}
		texts = append(texts, name, value)
	}
	if i := slices.IndexFunc(texts, func(text string) bool { return strings.Contains(text, "\x00") }); i >= 0 {
		return status.Errorf(codes.InvalidArgument, "%.64q, in the image's configuration, has a NUL", texts[i])
	}
	if dir := config.GetDirectory(); dir != "" && dir[0] != '/' {
		return status.Errorf(codes.InvalidArgument, "the working directory %.64q must start with /", dir)
	}
	return nil
}

// Override returns config with what over sets. Variables are added, and an entrypoint drops the command.
func Override(config, over *firebreakv1.ImageConfig) *firebreakv1.ImageConfig {
	merged := &firebreakv1.ImageConfig{
		User: cmp.Or(over.GetUser(), config.GetUser()), Directory: cmp.Or(over.GetDirectory(), config.GetDirectory()),
		Env: map[string]string{}, Entrypoint: config.GetEntrypoint(), Command: config.GetCommand(),
	}
	maps.Copy(merged.Env, config.GetEnv())
	maps.Copy(merged.Env, over.GetEnv())
	if len(over.GetEntrypoint()) > 0 {
		merged.Entrypoint, merged.Command = over.GetEntrypoint(), nil
	}
	if len(over.GetCommand()) > 0 {
		merged.Command = over.GetCommand()
	}
	return merged
}

// Main returns the image's own command, which may be empty. So is an entrypoint of one empty word.
func Main(config *firebreakv1.ImageConfig) []string {
	if slices.Equal(config.GetEntrypoint(), []string{""}) {
		return slices.Clone(config.GetCommand())
	}
	return slices.Concat(config.GetEntrypoint(), config.GetCommand())
}

// Apply returns a command with the image's defaults. The image's variables cannot undo the trust in
// the engagement's CA, though the command's own can.
func Apply(config *firebreakv1.ImageConfig, spec *firebreakv1.CommandSpec) *firebreakv1.CommandSpec {
	if proto.Size(config) == 0 {
		return spec
	}
	applied := proto.CloneOf(spec)
	applied.User, applied.Env = cmp.Or(spec.GetUser(), config.GetUser()), map[string]string{}
	if dir := spec.GetDirectory(); dir == "" {
		applied.Directory = config.GetDirectory()
	} else if dir[0] != '/' && config.GetDirectory() != "" {
		applied.Directory = config.GetDirectory() + "/" + dir
	}
	for name, value := range config.GetEnv() {
		if ours, taken := trust.Variables[name]; !taken {
			applied.Env[name] = value
		} else if name == trust.JavaVariable {
			applied.Env[name] = value + " " + ours
		}
	}
	maps.Copy(applied.Env, spec.GetEnv())
	return applied
}
