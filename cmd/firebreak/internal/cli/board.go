package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) board() *cobra.Command {
	var engagement string
	cmd := group("board", "Read and post to an engagement's message board", a.boardPost(&engagement), a.boardRead(&engagement), a.boardAttachment(&engagement),
		a.call("topics -e NAME", "List the topics", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
			return list(a, client.ListTopics(ctx, engagement), "TOPIC MESSAGES LAST TIME", func(t *firebreakv1.BoardTopic) []string {
				return []string{t.GetName(), fmt.Sprint(t.GetMessageCount()), fmt.Sprint(t.GetLastId()), when(t.GetLastTime())}
			})
		}))
	needEngagement(cmd, &engagement, "whose board")
	return cmd
}

func (a *app) boardPost(engagement *string) *cobra.Command {
	req := &firebreakv1.PostMessageRequest{}
	var paths []string
	cmd := a.call("post -e NAME TOPIC [TEXT]", `Post a message, and print its id; the text "-" is standard input`, 1, 2, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Engagement, req.Topic, req.Text = *engagement, args[0], strings.Join(args[1:], "")
		if req.GetText() == "-" {
			text, err := readInput("-")
			if err != nil {
				return err
			}
			req.Text = string(text)
		}
		if !utf8.ValidString(req.GetText()) {
			return errors.New("a message's text must be UTF-8; send other data with --attach")
		}
		size := 0
		for _, path := range paths {
			data, err := readInput(path)
			if err != nil {
				return err
			}
			req.Attachments = append(req.Attachments, &firebreakv1.BoardAttachment{Name: strings.ToValidUTF8(filepath.Base(path), "?"), Data: data})
			if size += len(data); size > firebreak.MaxAttachmentBytes {
				return fmt.Errorf("%s: a message's attachments come to at most %d MiB", path, firebreak.MaxAttachmentBytes>>20)
			}
		}
		m, err := client.PostMessage(ctx, req)
		if err != nil {
			return err
		}
		return a.result(m, fmt.Sprint(m.GetId()))
	})
	cmd.Flags().StringArrayVar(&paths, "attach", nil, "a file to attach; may be repeated")
	cmd.Flags().StringVar(&req.RequestId, "request-id", "", "a repeat with the same one posts nothing")
	return cmd
}

func (a *app) boardRead(engagement *string) *cobra.Command {
	req := &firebreakv1.ReadMessagesRequest{}
	var follow bool
	cmd := a.call("read -e NAME [TOPIC]", "Print the messages of one topic or of all, in order", 0, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Engagement, req.Topic = *engagement, strings.Join(args, "")
		read := client.Messages
		if follow {
			read = client.FollowMessages
		}
		for m, err := range read(ctx, req) {
			if follow && ctx.Err() != nil {
				return nil // Ctrl-C is how following ends.
			}
			if err == nil {
				width, _, _ := term.GetSize(int(os.Stdout.Fd()))
				err = a.result(m, messageLines(m, width)...)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	flags := cmd.Flags()
	flags.Uint64Var(&req.AfterId, "after", 0, "start after the message with this id")
	flags.Var(durationFlag{&req.Wait}, "wait", "how long to wait if there is none yet, up to 5m")
	flags.BoolVarP(&follow, "follow", "f", false, "go on with each new message")
	cmd.MarkFlagsMutuallyExclusive("wait", "follow")
	return cmd
}

// messageLines keeps what the author wrote behind a margin, so that it cannot pass for another's message.
// As quoted does, it breaks lines to fit a terminal's width.
func messageLines(m *firebreakv1.BoardMessage, width int) []string {
	author := m.GetAuthor()
	lines := []string{joinParts([]string{
		fmt.Sprint("#", m.GetId()), when(m.GetTime()), m.GetTopic(), "by", author.GetRole(), cmp.Or(author.GetSandbox(), author.GetToken()), labelled("in", author.GetBranch()),
	})}
	add := func(margin, text string) {
		start, columns := 0, len(margin)
		for i, c := range text {
			wide := 1
			if c >= 0x1100 { // From here on, a character may take two columns.
				wide = 2
			}
			if columns += wide; width > 0 && columns > width {
				lines, start, columns = append(lines, margin+text[start:i]), i, len(margin)+wide
			}
		}
		lines = append(lines, margin+text[start:])
	}
	for line := range strings.Lines(m.GetText()) {
		line = strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r")
		add("| ", plain.Line(strings.ReplaceAll(line, "\t", "    ")))
	}
	for _, attachment := range m.GetAttachments() {
		add("+ ", fmt.Sprintf("%s (%s)", attachment.GetName(), counted(attachment.GetSize(), "byte")))
	}
	return lines
}

func (a *app) boardAttachment(engagement *string) *cobra.Command {
	var path string
	cmd := a.call("attachment -e NAME ID ATTACHMENT", "Print one of a message's attachments, or save it", 2, 2, func(ctx context.Context, client *firebreak.Client, args []string) error {
		id, err := strconv.ParseUint(strings.TrimPrefix(args[0], "#"), 10, 64)
		if err != nil {
			return fmt.Errorf("%q is not a message's id, which is a number", args[0])
		}
		data, err := client.ReadAttachment(ctx, *engagement, id, args[1])
		if err != nil {
			return err
		}
		described := object{{"id", id}, {"name", args[1]}, {"size", len(data)}}
		switch {
		case path != "" && path != "-":
			if err := os.WriteFile(path, data, 0o600); err != nil {
				return err
			}
			return a.result(described)
		case a.json:
			return a.result(append(described, bytesMember("data", data)))
		}
		stdout, flush := guarded(os.Stdout)
		defer flush()
		_, err = stdout.Write(data)
		return err
	})
	cmd.Flags().StringVarP(&path, "output", "o", "", "the file to write (default: standard output)")
	return cmd
}
