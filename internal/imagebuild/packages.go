package imagebuild

import (
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"buf.build/go/protovalidate"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	// maxPackageList bounds the file, in bytes.
	maxPackageList = 1 << 20
	// maxPackages is the API's limit.
	maxPackages = 4096
)

// ReadPackages reads Debian packages apart by spaces, commas or lines, with comments after #. It also takes lines
// that a backslash continues, and the output of `dpkg --get-selections`.
func ReadPackages(path string) ([]string, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, textunicode.BOMOverride(transform.Nop)), maxPackageList+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxPackageList {
		return nil, fmt.Errorf("%s is over %d MiB", path, maxPackageList>>20)
	}
	var packages []string
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n") {
		line, _, _ = strings.Cut(line, "#")
		words := strings.FieldsFunc(strings.TrimSuffix(strings.TrimSpace(line), `\`), func(c rune) bool { return unicode.IsSpace(c) || c == ',' })
		if len(words) == 2 {
			switch words[1] {
			case "install", "hold":
				words = words[:1]
			case "deinstall", "purge":
				continue
			}
		}
		if len(packages)+len(words) > maxPackages {
			return nil, fmt.Errorf("%s:%d: a template takes at most %d packages", path, i+1, maxPackages)
		}
		for _, word := range words {
			if protovalidate.Validate(&firebreakv1.BuildTemplateHeader{Name: "any", Packages: []string{word}}) != nil {
				return nil, fmt.Errorf("%s:%d: %.100q is not a Debian package; expected NAME, NAME:ARCHITECTURE or NAME=VERSION", path, i+1, word)
			}
		}
		packages = append(packages, words...)
	}
	if len(packages) == 0 {
		return nil, fmt.Errorf("%s lists no packages", path)
	}
	return packages, nil
}
