package mcpserver

import (
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/plain"
)

type hold struct {
	ID     string `json:"id"`
	State  string `json:"state"`
	Method string `json:"method"`
	URL    string `json:"url"`
	Reason string `json:"reason"`
	Note   string `json:"note,omitempty" jsonschema:"From the person who answered."`
}

func holdOf(h *firebreakv1.Hold) hold {
	return hold{h.GetId(), word(h.GetState()), line(h.GetMethod()), line(h.GetUrl()), line(h.GetReason()), plain.Text(h.GetNote())}
}

type holdInput struct {
	ID string `json:"id" jsonschema:"The hold's id, from a command's result."`
	offsetInput
}

type answeredHold struct {
	hold
	Failure  string `json:"failure,omitempty" jsonschema:"Why an approved request got no response."`
	Response piece  `json:"response" jsonschema:"The head and the first 64 KiB of the body, once the exchange is over."`
}

func (s *Server) getHold(ctx context.Context, in holdInput) (answeredHold, error) {
	h, err := s.client.GetHold(ctx, in.ID)
	if err != nil {
		return answeredHold{}, err
	}
	response, err := in.of(h.GetResponse(), in.Offset)
	return answeredHold{holdOf(h), line(h.GetFailure()), response}, err
}
