package state

import (
	"google.golang.org/protobuf/types/known/emptypb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// RulesKey is that of the one entry in Platform.
var RulesKey = Key{"rules"}

// Proposals has the versions of engagements that wait for the platform, by tenant, engagement and id.
func (s *Store) Proposals() Table[*firebreakv1.Proposal] {
	return newTable[*firebreakv1.Proposal](s.Client, "proposals", "proposal")
}

// Unsettled has an entry from a change of the platform's until every engagement that it is about has it, by
// tenant. "*" stands for all.
func (s *Store) Unsettled() Table[*emptypb.Empty] {
	return newTable[*emptypb.Empty](s.Client, "unsettled", "change")
}
