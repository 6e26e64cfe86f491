// Package starter writes the commented engagement file that `firebreak init` gives a new user.
package starter

import (
	_ "embed"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/engagement"
)

//go:embed starter.yaml
var skeleton string

// Answers are what the user has decided already.
type Answers struct {
	Name, Expires, AuthorizedBy string
	Include, Exclude            []string
	// Schema, unless it is empty, is the path of the JSON Schema from the file.
	Schema string
}

// Write returns a file that the parser takes, or else why it does not.
func Write(answers Answers) (string, error) {
	text := strings.NewReplacer(
		"$NAME", quote(answers.Name), "$EXPIRES", quote(answers.Expires), "$AUTHORIZED_BY", quote(answers.AuthorizedBy),
		" $INCLUDE", rules(answers.Include), " $EXCLUDE", rules(answers.Exclude),
	).Replace(skeleton)
	if answers.Schema != "" {
		text = "# yaml-language-server: $schema=./" + answers.Schema + "\n" + text
	}
	if _, err := engagement.Parse("line", text, time.Now(), engagement.NoLoader); err != nil {
		return "", fmt.Errorf("nothing was written, since the file would have mistakes:\n%w", err)
	}
	return text, nil
}

// quote uses only escapes that YAML has too.
func quote(text string) string { return strconv.QuoteToASCII(text) }

func rules(all []string) string {
	if len(all) == 0 {
		return " []"
	}
	var text strings.Builder
	for _, rule := range all {
		text.WriteString("\n    - " + quote(rule))
	}
	return text.String()
}
