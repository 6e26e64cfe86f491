package engagement

import (
	"errors"
	"io/fs"
	"slices"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/compose"
)

// Gather is the client's half of Read: it fills in the files and variables that a file uses, its scope file
// aside. It leaves mistakes to Read, unless there is a file that it could not load, or a path that the Compose
// file may not take.
func Gather(file *firebreakv1.EngagementFile, load Loader, locate Locator, environment compose.Lookup) error {
	file.Files, file.Variables, file.EnvironmentNames = map[string][]byte{}, map[string]string{}, nil
	recorded := func(name string) (string, bool) {
		value, ok := environment(name)
		if i, listed := slices.BinarySearch(file.EnvironmentNames, name); ok && !listed {
			file.EnvironmentNames = slices.Insert(file.EnvironmentNames, i, name)
		}
		return value, ok
	}
	failed := false
	_, err := readFile(file.GetFilename(), file.GetText(), time.Now(), sources{
		locate: locate, refused: func() { failed = true },
		loadScope: func(string) ([]byte, error) { return file.GetScopeFile(), nil },
		load: func(name string) ([]byte, error) {
			if data, ok := file.Files[name]; ok {
				return data, nil
			}
			data, err := load(name)
			if failed = failed || err != nil; err == nil {
				file.Files[name] = data
			}
			return data, err
		},
		variables: func(envFile string, required bool) (compose.Lookup, error) {
			lookup, err := localVariables(envFile, required, load, recorded)
			failed = failed || err != nil
			return func(name string) (string, bool) {
				value, ok := lookup(name)
				if value = strings.ToValidUTF8(value, "\uFFFD"); ok {
					file.Variables[name] = value
				}
				return value, ok
			}, err
		},
	})
	if failed {
		return err
	}
	return nil
}

// given is for variables that a client has gathered.
func given(values map[string]string) func(string, bool) (compose.Lookup, error) {
	return func(string, bool) (compose.Lookup, error) {
		return func(name string) (string, bool) {
			value, ok := values[name]
			return value, ok
		}, nil
	}
}

// localVariables has the environment's over those of a .env file.
func localVariables(envFile string, required bool, load Loader, environment compose.Lookup) (compose.Lookup, error) {
	// The Compose file may be the work of the target's owner, and the client's token is among these.
	safe := func(name string) (string, bool) {
		if strings.HasPrefix(name, "FIREBREAK_") {
			return "", false
		}
		return environment(name)
	}
	data, err := load(envFile)
	if errors.Is(err, fs.ErrNotExist) && !required {
		return safe, nil
	} else if err != nil {
		return nil, err
	}
	text, err := Decode(envFile, data)
	if err != nil {
		return nil, err
	}
	values, err := compose.ReadEnv(envFile, text, safe)
	return func(name string) (string, bool) {
		if value, ok := safe(name); ok {
			return value, true
		}
		value, ok := values[name]
		return value, ok
	}, err
}
