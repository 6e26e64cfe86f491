package firebreak

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// GetTemplate describes a template.
func (c *Client) GetTemplate(ctx context.Context, name string) (*firebreakv1.Template, error) {
	reply, err := c.Templates.GetTemplate(ctx, &firebreakv1.GetTemplateRequest{Name: name})
	return reply.GetTemplate(), err
}

// CreateTemplate gives an existing template's image another size.
func (c *Client) CreateTemplate(ctx context.Context, req *firebreakv1.CreateTemplateRequest) (*firebreakv1.Template, error) {
	reply, err := c.Templates.CreateTemplate(ctx, req)
	return reply.GetTemplate(), err
}

// DeleteTemplate leaves the sandboxes that were made from it running.
func (c *Client) DeleteTemplate(ctx context.Context, name string) error {
	_, err := c.Templates.DeleteTemplate(ctx, &firebreakv1.DeleteTemplateRequest{Name: name})
	return err
}

// BuildTemplateFrom is BuildTemplate with streams, of which either may be nil. log gets a line for each step,
// and what the set-up commands print, which is a guest's. If log fails, the build is abandoned.
func (c *Client) BuildTemplateFrom(ctx context.Context, header *firebreakv1.BuildTemplateHeader, tar io.Reader, log io.Writer) (*firebreakv1.Template, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var files func(io.Writer) error
	if tar != nil {
		files = copying(tar)
	}
	var failure error
	template, err := c.BuildTemplate(ctx, header, files, func(reply *firebreakv1.BuildTemplateResponse) {
		if log == nil || failure != nil {
			return
		}
		text := reply.GetOutput()
		if reply.GetStep() != "" {
			text = []byte(reply.GetStep() + "\n")
		}
		if _, failure = log.Write(text); failure != nil {
			cancel()
		}
	})
	if err != nil && failure != nil {
		err = fmt.Errorf("writing the build's log: %w", failure)
	}
	return template, err
}

// BuildTemplate makes a template. files writes one uncompressed tar: the whole image, or with
// header.From a layer to lay over that template. It may be nil. progress, which may be nil too, is
// told of each step and of what the set-up commands print, while files may still be running.
func (c *Client) BuildTemplate(ctx context.Context, header *firebreakv1.BuildTemplateHeader, files func(io.Writer) error,
	progress func(*firebreakv1.BuildTemplateResponse),
) (*firebreakv1.Template, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Templates.BuildTemplate(ctx)
	if err != nil {
		return nil, err
	}
	sent := make(chan error, 1)
	go func() {
		err := sendBuild(stream, header, files)
		if sent <- err; err != nil {
			cancel() // This is what tells the server to keep nothing.
		}
	}()
	for {
		reply, err := stream.Recv()
		if err == nil && reply.GetTemplate() == nil {
			if progress != nil {
				progress(reply)
			}
			continue
		}
		select {
		case failure := <-sent:
			if failure != nil {
				return nil, failure
			}
		default: // The server has ended the call, so the next write fails.
			cancel()
			<-sent //nolint:errcheck // It failed because the call has ended.
		}
		if errors.Is(err, io.EOF) {
			err = errors.New("the build ended without a template")
		}
		return reply.GetTemplate(), err
	}
}

// sendBuild returns nil if the server has ended the call, since that has the reason.
func sendBuild(stream firebreakv1.TemplateService_BuildTemplateClient, header *firebreakv1.BuildTemplateHeader, files func(io.Writer) error) error {
	refused := false
	send := func(req *firebreakv1.BuildTemplateRequest) error {
		err := stream.Send(req)
		refused = errors.Is(err, io.EOF)
		return err
	}
	err := send(&firebreakv1.BuildTemplateRequest{Item: &firebreakv1.BuildTemplateRequest_Header{Header: header}})
	if err == nil && files != nil {
		out := bufio.NewWriterSize(chunk.Writer(func(data []byte) error {
			return send(&firebreakv1.BuildTemplateRequest{Item: &firebreakv1.BuildTemplateRequest_Data{Data: data}})
		}), chunk.Size)
		if err = files(out); err == nil {
			err = out.Flush()
		}
	}
	if err != nil && !refused {
		return err
	}
	return stream.CloseSend()
}

// ListTemplates yields the templates.
func (c *Client) ListTemplates(ctx context.Context) iter.Seq2[*firebreakv1.Template, error] {
	return pages(func(token string) ([]*firebreakv1.Template, string, error) {
		reply, err := c.Templates.ListTemplates(ctx, &firebreakv1.ListTemplatesRequest{PageToken: token})
		return reply.GetTemplates(), reply.GetNextPageToken(), err
	})
}
