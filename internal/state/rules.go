package state

import (
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// A rule says who may use a table, and whether it is in a backup. Schedulers read every table, and etcd's
// own members may do anything.
type rule struct {
	// Writers may read too. Each of owners may write below its own role's name alone.
	readers, writers, owners []pki.Role
	// observed means that schedulers may not write it, which they may any other.
	observed bool
	// passing means that it is about this cluster's machines or what runs on them, and no backup has it.
	passing bool
}

const (
	nodeagent, proxy  = pki.NodeAgent, pki.Proxy
	monitor, listener = pki.Monitor, pki.Listener
)

// limited are the roles that have only what the rules give them.
var limited = []pki.Role{nodeagent, proxy, monitor, listener}

func by(roles ...pki.Role) []pki.Role { return roles }

// rules are by the table's name in etcd. A table with none is the schedulers' alone, and is backed up.
var rules = map[string]rule{
	"tenants":     {readers: by(monitor, proxy)},
	"purged":      {},
	"tokens":      {},
	"usage":       {},
	"weights":     {},
	"allowances":  {},
	"admissions":  {passing: true},
	"proposals":   {},
	"unsettled":   {},
	"platform":    {readers: by(proxy)},
	"networks":    {},
	"engagements": {readers: limited},
	"secrets":     {},
	secretMarks:   {readers: by(proxy), passing: true},
	"authorities": {},

	"templates":      {},
	"images":         {writers: by(nodeagent)},
	"image-bakes":    {writers: by(nodeagent), passing: true},
	"bakes":          {writers: by(nodeagent), observed: true, passing: true},
	"builds":         {passing: true},
	"sandboxes":      {readers: by(nodeagent)},
	"claims":         {writers: by(nodeagent), passing: true},
	"exits":          {writers: by(nodeagent), passing: true},
	"requests":       {passing: true},
	"snapshots":      {writers: by(nodeagent)}, // Forensic ones.
	"snapshot-names": {},
	"folders":        {},
	"branches":       {writers: by(nodeagent), passing: true},
	"routes":         {readers: by(proxy), passing: true},
	"sets":           {passing: true},

	"ledgers":       {writers: by(proxy)},
	"dockets":       {writers: by(proxy)},
	"holds":         {readers: by(listener), writers: by(proxy)},
	"hold-contents": {writers: by(proxy), passing: true},
	// Whoever is told of a halt that etcd lacks stores it.
	"halts":        {writers: limited},
	"halt-changes": {writers: limited, passing: true},

	"hosts":     {readers: by(proxy, monitor), writers: by(nodeagent)},
	"nodes":     {writers: by(nodeagent), observed: true, passing: true},
	"proxies":   {readers: by(monitor), writers: by(proxy), passing: true},
	"listeners": {readers: by(proxy, monitor), writers: by(listener), observed: true, passing: true},
	"monitors":  {writers: by(monitor), observed: true, passing: true},
	"members":   {readers: by(proxy), owners: limited, passing: true},

	"trust":         {readers: limited, passing: true},
	"trust-reports": {owners: limited, passing: true},
	"sealing":       {passing: true},
	"keepers":       {passing: true},
	"restoring":     {passing: true},
	"election":      {passing: true},
	locks:           {passing: true},
}
