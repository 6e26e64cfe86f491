package engagement

import (
	"cmp"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/compose"
	"github.com/firebreak-dev/firebreak/internal/mistakes"
	"github.com/firebreak-dev/firebreak/internal/scopefile"
)

// Limits on an engagement file.
const (
	MaxFileBytes = 2 << 20
	// MaxRules applies to each list of scope rules.
	MaxRules = scopefile.MaxRules
	// MaxStoredBytes bounds it as it is understood, so that the record fits in one etcd value.
	MaxStoredBytes = 1<<20 + 256<<10
	MaxLifetime    = 5 * 366 * 24 * time.Hour

	// DefaultHoldTimeout is how long a hold waits for an answer, unless the file says.
	DefaultHoldTimeout = 5 * time.Minute
	maxHoldTimeout     = 7 * 24 * time.Hour
)

var namePattern = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

// A Loader returns the contents of a file that an engagement file names.
type Loader func(name string) ([]byte, error)

// NoLoader is the Loader of an engagement file that came alone.
func NoLoader(string) ([]byte, error) { return nil, notSentError{} }

// A notSentError wraps fs.ErrNotExist, so that an optional file that was not sent is just absent.
type notSentError struct{}

func (notSentError) Error() string {
	return "its contents were not sent with the engagement, and the server opens no file"
}

func (notSentError) Unwrap() error { return fs.ErrNotExist }

// sources are what a file may refer to.
type sources struct {
	load, loadScope Loader
	// variables returns those for a Compose file, given the name of its .env file.
	variables func(envFile string, required bool) (compose.Lookup, error)
	// built has, by replica, the templates that the client has built, and checks their images' health checks.
	built  map[string]string
	checks map[string]*firebreakv1.ReadinessCheck
	// environment has the names that the client's environment gave a value.
	environment []string
	// locate is nil on the server, which has no paths to judge. refused is told of each path that is not to be read.
	locate  Locator
	refused func()
}

// A Reading is an engagement, and what else its file says.
type Reading struct {
	Engagement *firebreakv1.Engagement
	// Recipes has one for each replica, in order.
	Recipes []Recipe
	// Routes has those of each virtual service, by their digest.
	Routes map[string][]byte
}

// Parse reads an engagement file. Durations count from now. The error names each mistake as
// FILENAME:LINE.
func Parse(filename, text string, now time.Time, load Loader) (*firebreakv1.Engagement, error) {
	reading, err := readFile(filename, text, now, sources{load: load, loadScope: load, variables: given(nil)})
	if err != nil {
		return nil, err
	}
	return reading.Engagement, nil
}

// Read is Parse for a file that comes with all that it names. It opens none.
func Read(file *firebreakv1.EngagementFile, now time.Time) (*Reading, error) {
	from := sources{loadScope: NoLoader, variables: given(file.GetVariables()), built: file.GetTemplates(), checks: file.GetImageChecks()}
	from.environment = file.GetEnvironmentNames()
	from.load = func(name string) ([]byte, error) {
		if data, ok := file.GetFiles()[name]; ok {
			return data, nil
		}
		return NoLoader(name)
	}
	if file.ScopeFile != nil {
		from.loadScope = func(string) ([]byte, error) { return file.GetScopeFile(), nil }
	}
	return readFile(cmp.Or(file.GetFilename(), "line"), file.GetText(), now, from)
}

func readFile(filename, text string, now time.Time, from sources) (*Reading, error) {
	r := &reader{List: mistakes.List{Filename: filename}, sources: from, out: &Reading{}}
	root := r.document(text)
	if root == nil {
		return nil, r.Err()
	}
	top := r.mapping(root, "", []string{
		"name", "expires", "authorized_by", "environment", "scope", "channels", "tls", "windows", "credentials",
		"grants", "hold_timeout", "limits", "allow_emulation", "replicas", "compose", "staging", "services",
		"monitor", "reviewer", "webhooks", "keep_bodies", "caps",
	})
	r.require(root, top, "", "name", "expires")
	e := &firebreakv1.Engagement{
		Name:           r.text(top["name"], "name"),
		AuthorizedBy:   r.text(top["authorized_by"], "authorized_by"),
		Environment:    cmp.Or(r.oneOf(top["environment"], "environment", "test", "production"), "test"),
		AllowEmulation: r.boolean(top["allow_emulation"], "allow_emulation"),
		ExpireTime:     timestamppb.New(r.expiry(top["expires"], "expires", now)),
		HoldTimeout:    durationpb.New(cmp.Or(r.duration(top["hold_timeout"], "hold_timeout", maxHoldTimeout), DefaultHoldTimeout)),
		Windows:        r.windows(top["windows"]),
		Grants:         r.grants(top["grants"], now),
		Limits:         r.limits(top["limits"]),
		Tls:            r.tls(top["tls"]),
		Staging:        r.staging(top["staging"]),
		Monitor:        r.monitor(top["monitor"]),
		Caps:           r.caps(top["caps"]),
	}
	if top["name"] != nil && !namePattern.MatchString(e.Name) {
		r.fail(top["name"], "name: %q must be 1 to 63 lower-case letters, digits and inner hyphens", e.Name)
	}
	if keep := r.duration(top["keep_bodies"], "keep_bodies", maxKeepBodies); keep > 0 {
		e.KeepBodies = durationpb.New(keep)
	}
	r.readScope(top["scope"], e)
	r.readChannels(top["channels"], e)
	r.readCredentials(top["credentials"], e)
	r.readServices(top["services"], e)
	r.readReplicas(top, e)
	r.readReviewer(top["reviewer"], e)
	r.readWebhooks(top["webhooks"], e)
	AssignAddresses(e, nil)
	if proto.Size(e) > MaxStoredBytes {
		r.fail(cmp.Or(top["scope"], root), "the rules come to more than %d bytes; use ranges and wildcards, or split the engagement", MaxStoredBytes)
	}
	if err := r.Err(); err != nil {
		return nil, err
	}
	r.out.Engagement = e
	return r.out, addNotices(e)
}

var namesExpiry = regexp.MustCompile(`(?m)(^|[{,])\s*["']?expires["']?\s*:`)

// Resembles tells an engagement file, even a faulty one, from a scope file.
func Resembles(filename string, data []byte) bool {
	text, err := Decode(filename, data)
	if err != nil {
		text = string(data)
	}
	var top struct{ Name, Scope yaml.Node }
	return slices.Contains([]string{".yaml", ".yml"}, strings.ToLower(filepath.Ext(filename))) || namesExpiry.MatchString(text) ||
		(err == nil && yaml.Unmarshal([]byte(text), &top) == nil && top.Name.Kind == yaml.ScalarNode && top.Scope.Kind == yaml.MappingNode)
}
