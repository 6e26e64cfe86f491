package firebreak

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// RecordTrajectory puts what an agent outside its sandbox thought and did in the evidence, and returns once
// it is on disk. Give each step once.
func (c *Client) RecordTrajectory(ctx context.Context, req *firebreakv1.RecordTrajectoryRequest) error {
	_, err := c.Trajectories.RecordTrajectory(ctx, req)
	return err
}

// Steps returns those of an event of the kind "trajectory". It has none if its body has been left out or removed.
func Steps(e *firebreakv1.Event) ([]*firebreakv1.Step, error) {
	var t firebreakv1.Trajectory
	for _, body := range e.GetBodies() {
		if body.GetName() == "steps" && len(body.GetData()) > 0 {
			if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body.GetData(), &t); err != nil {
				return nil, fmt.Errorf("the steps of event %d: %w", e.GetId(), err)
			}
		}
	}
	return t.GetSteps(), nil
}
