package firebreak

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"go.yaml.in/yaml/v3"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

// maxNamedFileBytes is the API's limit on EngagementFile.scope_file, and serves for the other files too.
const maxNamedFileBytes = 8 << 20

// WithScopeFile returns an engagement file together with the local file that its scope.file names,
// if any. A relative name starts from the directory of filename. The text may name any file that
// this process can read, so it must come from somebody who may read them too.
func WithScopeFile(filename, text string) (*firebreakv1.EngagementFile, error) {
	file := &firebreakv1.EngagementFile{Filename: filename, Text: text}
	var top struct{ Scope struct{ File yaml.Node } }
	_ = yaml.Unmarshal([]byte(text), &top) // The server says better what is wrong with it.
	named := top.Scope.File
	path := strings.TrimSpace(named.Value)
	if named.Kind != yaml.ScalarNode || named.Tag == "!!null" || path == "" {
		return file, nil
	}
	var err error
	if file.ScopeFile, err = readNamedFile(beside(filename, path)); err != nil {
		return nil, fmt.Errorf("%s:%d: scope.file: %w", filename, named.Line, err)
	}
	return file, nil
}

// WithFiles is WithScopeFile, and also reads the other local files that the server needs: a Compose file,
// and the documents of virtual services. It adds the variables that the Compose file uses, from this process's
// environment and the .env file. It refuses a Compose file that takes a path from outside its directory, unless
// compose.outside lists that. It builds no template: a replica with an image needs one in Templates.
func WithFiles(filename, text string) (*firebreakv1.EngagementFile, error) {
	file, err := WithScopeFile(filename, text)
	if err != nil {
		return nil, err
	}
	load := func(name string) ([]byte, error) { return readNamedFile(beside(filename, name)) }
	return file, engagement.Gather(file, load, func(name string) (string, error) { return locate(beside(filename, name)) }, os.LookupEnv)
}

// locate is an engagement.Locator.
func locate(path string) (string, error) {
	if _, err := os.Stat(path); err != nil {
		return "", err
	}
	found, err := filepath.EvalSymlinks(path)
	if err == nil && !filepath.IsAbs(found) {
		var dir string
		if dir, err = os.Getwd(); err == nil { // Not joined, since that would clean ".." away after a link.
			found, err = filepath.EvalSymlinks(dir + string(filepath.Separator) + found)
		}
	}
	if err != nil { // Not wrapped: a link in /proc may seem to lead to nothing, and open all the same.
		return "", fmt.Errorf("cannot tell where %s leads: %s", path, err.Error())
	}
	return found, nil
}

// beside returns the path of what a file names.
func beside(filename, name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(filepath.Dir(filename), name)
}

func readNamedFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxNamedFileBytes+1))
	if len(data) > maxNamedFileBytes {
		return nil, fmt.Errorf("%s is larger than the limit of %d MiB", path, maxNamedFileBytes>>20)
	}
	return data, err
}
