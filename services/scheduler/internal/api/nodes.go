package api

import (
	"context"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

func (s *Server) ListNodes(ctx context.Context, req *firebreakv1.ListNodesRequest) (*firebreakv1.ListNodesResponse, error) {
	hosts, next, err := page(ctx, s.Store.Hosts, nil, req, func(host *meshv1.HostRecord) bool { return !host.GetRemoved() })
	if err != nil {
		return nil, err
	}
	nodes, err := s.Fleet.Describe(ctx, hosts...)
	return &firebreakv1.ListNodesResponse{Nodes: nodes, NextPageToken: next}, err
}

func (s *Server) CordonNode(ctx context.Context, req *firebreakv1.CordonNodeRequest) (*firebreakv1.CordonNodeResponse, error) {
	host, err := s.Fleet.Cordon(ctx, req.GetName(), req.GetCordoned())
	if err != nil {
		return nil, err
	}
	nodes, err := s.Fleet.Describe(ctx, host)
	return &firebreakv1.CordonNodeResponse{Node: nodes[0]}, err
}

func (s *Server) DrainNode(req *firebreakv1.DrainNodeRequest, stream firebreakv1.ClusterService_DrainNodeServer) error {
	ctx, send := stream.Context(), serially(stream.Send)
	return s.Fleet.Drain(ctx, req.GetName(), req.GetCold(), auth.From(ctx).Token.GetId(), func(key state.Key, node string, err error) {
		reply := &firebreakv1.DrainNodeResponse{Tenant: key[0], Id: key[1], Result: &firebreakv1.DrainNodeResponse_Node{Node: node}}
		if err != nil {
			reply.Result = &firebreakv1.DrainNodeResponse_Failure{Failure: failureOf(err)}
		}
		send(reply)
	})
}

func (s *Server) RemoveNode(ctx context.Context, req *firebreakv1.RemoveNodeRequest) (*firebreakv1.RemoveNodeResponse, error) {
	return &firebreakv1.RemoveNodeResponse{}, s.Fleet.RemoveHost(ctx, req.GetName())
}
