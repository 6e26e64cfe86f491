package cli

import (
	"bytes"
	"io"
	"os"
	"regexp"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/firebreak-dev/firebreak/internal/plain"
)

const (
	// lastQuestion asks a terminal for its version, which no guest can. Terminals answer in order.
	lastQuestion = "\x1b[>c"
	// answerTime is for the few that never answer it, such as Linux's console.
	answerTime = 5 * time.Second
)

var lastAnswer = regexp.MustCompile(`\x1b\[>[0-9;]*c`)

// A borrowedTerminal is the user's own, made raw for a guest.
type borrowedTerminal struct {
	// keys also has the terminal's answers. It is closed when the terminal cannot be read.
	keys <-chan []byte
	was  *term.State
}

func borrowTerminal() (borrowedTerminal, error) {
	was, err := term.MakeRaw(int(os.Stdin.Fd()))
	if err != nil {
		return borrowedTerminal{}, err
	}
	keys := make(chan []byte)
	go func() { // Ends with the program, if no key comes.
		defer close(keys)
		for buffer := make([]byte, 4096); ; {
			n, err := os.Stdin.Read(buffer)
			if err != nil {
				return
			}
			keys <- bytes.Clone(buffer[:n])
		}
	}()
	return borrowedTerminal{keys, was}, nil
}

// giveBack undoes whatever the guest has done to it, and if the guest has asked it anything, leaves no answer to be typed at the user's own shell.
func (t borrowedTerminal) giveBack(asked bool) {
	_, _ = io.WriteString(os.Stdout, plain.ResetScreen)
	if asked {
		_, _ = io.WriteString(os.Stdout, lastQuestion)
		discardAnswers(t.keys)
	}
	fd := int(os.Stdin.Fd())
	_ = unix.IoctlSetInt(fd, unix.TCFLSH, unix.TCIFLUSH)
	_ = term.Restore(fd, t.was)
}

// discardAnswers reads up to the answer to lastQuestion.
func discardAnswers(keys <-chan []byte) {
	var seen []byte
	for limit := time.After(answerTime); !lastAnswer.Match(seen); {
		select {
		case more, open := <-keys:
			if !open {
				return
			}
			seen = append(seen[max(0, len(seen)-64):], more...) // An answer can come in parts.
		case <-limit:
			return
		}
	}
}
