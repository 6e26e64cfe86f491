package state

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A Key is the path of a record in its table, or the start of one. No part holds a "/".
type Key []string

// A Table holds one kind of record. Its errors are gRPC statuses that a client may be shown.
type Table[T proto.Message] struct {
	cache *cache
	// copy is nil if the table is not cached.
	copy         *tableCopy
	prefix, noun string
	// marks, if set, is the prefix of an empty record that is written and removed with each of the table's.
	// Revision reads that, since etcd shows a record's revision only to those who may read its value.
	marks string
}

func newTable[T proto.Message](c *cache, name, noun string) Table[T] {
	t := Table[T]{cache: c, prefix: root + name + "/", noun: noun}
	if name == "secrets" {
		t.marks = root + secretMarks + "/"
	}
	return t
}

// public returns the table that has this one's revisions.
func (t Table[T]) public() Table[T] {
	return Table[T]{cache: t.cache, prefix: cmp.Or(t.marks, t.prefix), noun: t.noun}
}

func (t Table[T]) path(key Key) string { return t.prefix + strings.Join(key, "/") }

func (t Table[T]) decode(key, value []byte) (T, error) {
	var zero T
	record, _ := zero.ProtoReflect().New().Interface().(T)
	if err := proto.Unmarshal(value, record); err != nil {
		return zero, status.Errorf(codes.DataLoss, "the record %s cannot be read: %v", key, err)
	}
	return record, nil
}

// NotFound is the error for a record that is missing, or that the caller must not know of.
func (t Table[T]) NotFound(name string) error {
	return status.Errorf(codes.NotFound, "no %s %q", t.noun, name)
}

// IsNotFound reports whether err came from NotFound.
func IsNotFound(err error) bool { return status.Code(err) == codes.NotFound }

// IgnoreNotFound returns nil for an error from NotFound.
func IgnoreNotFound(err error) error {
	if IsNotFound(err) {
		return nil
	}
	return err
}

func unavailable(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return status.Errorf(codes.Unavailable, "etcd: %v", err)
}

// Get returns a record.
func (t Table[T]) Get(ctx context.Context, key Key) (T, error) {
	record, _, err := t.get(ctx, key)
	return record, err
}

func (t Table[T]) get(ctx context.Context, key Key) (record T, revision int64, err error) {
	if t.copy != nil && t.cache.confirm(ctx) {
		return t.recall(ctx, key)
	}
	return t.fetch(ctx, key)
}

func (t Table[T]) fetch(ctx context.Context, key Key) (record T, revision int64, err error) {
	reply, err := t.cache.read(ctx, t.path(key))
	if err != nil {
		return record, 0, err
	}
	if len(reply.Kvs) == 0 {
		return record, 0, t.NotFound(key[len(key)-1])
	}
	record, err = t.decode(reply.Kvs[0].Key, reply.Kvs[0].Value)
	return record, reply.Kvs[0].ModRevision, err
}

// Revision returns a number that changes whenever the record does, and is 0 if there is none.
// It has been confirmed by a quorum.
func (t Table[T]) Revision(ctx context.Context, key Key) (int64, error) {
	if t.copy != nil && t.copy.maxBytes == 0 && t.cache.confirm(ctx) {
		_, revision, err := t.recall(ctx, key)
		return revision, IgnoreNotFound(err)
	}
	reply, err := t.cache.read(ctx, t.public().path(key), clientv3.WithKeysOnly())
	if err != nil || len(reply.Kvs) == 0 {
		return 0, err
	}
	return reply.Kvs[0].ModRevision, nil
}

// Revisions is Revision for each record below a prefix, by the rest of its key.
func (t Table[T]) Revisions(ctx context.Context, prefix Key) (map[string]int64, error) {
	t = t.public()
	reply, err := t.cache.read(ctx, t.below(prefix), clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	revisions := map[string]int64{}
	for _, kv := range reply.Kvs {
		revisions[strings.TrimPrefix(string(kv.Key), t.below(prefix))] = kv.ModRevision
	}
	return revisions, nil
}

func (t Table[T]) putOp(key Key, record T, options ...clientv3.OpOption) clientv3.Op {
	value, err := proto.Marshal(record)
	if err != nil {
		// Only text that is not UTF-8 can do this, and it is cleaned where it comes in.
		panic(fmt.Sprintf("encoding %s: %v", t.path(key), err))
	}
	return clientv3.OpPut(t.path(key), string(value), options...)
}

func (t Table[T]) putOps(key Key, record T, options ...clientv3.OpOption) []clientv3.Op {
	ops := []clientv3.Op{t.putOp(key, record, options...)}
	if t.marks != "" {
		ops = append(ops, clientv3.OpPut(t.public().path(key), ""))
	}
	return ops
}

func (t Table[T]) deleteOps(path string, options ...clientv3.OpOption) []clientv3.Op {
	ops := []clientv3.Op{clientv3.OpDelete(path, options...)}
	if t.marks != "" {
		ops = append(ops, clientv3.OpDelete(t.marks+strings.TrimPrefix(path, t.prefix), options...))
	}
	return ops
}

// Put stores a record, whether or not there is one.
func (t Table[T]) Put(ctx context.Context, key Key, record T, options ...clientv3.OpOption) error {
	_, err := t.cache.commit(ctx, nil, t.putOps(key, record, options...)...)
	return err
}

// Create stores a record that must be new.
func (t Table[T]) Create(ctx context.Context, key Key, record T) error {
	created, err := t.cache.commit(ctx, []clientv3.Cmp{absent(t.path(key))}, t.putOps(key, record)...)
	if err == nil && !created {
		return status.Errorf(codes.AlreadyExists, "the %s %q already exists", t.noun, key[len(key)-1])
	}
	return err
}

// Update applies change to a record, again if someone else changed it meanwhile.
func (t Table[T]) Update(ctx context.Context, key Key, change func(T) error) (T, error) {
	for {
		record, revision, err := t.get(ctx, key)
		if err == nil {
			err = change(record)
		}
		if err != nil {
			return record, err
		}
		unchanged := clientv3.Compare(clientv3.ModRevision(t.path(key)), "=", revision)
		if stored, err := t.cache.commit(ctx, []clientv3.Cmp{unchanged}, t.putOps(key, record)...); stored || err != nil {
			return record, err
		}
	}
}

// Delete removes a record that must exist.
func (t Table[T]) Delete(ctx context.Context, key Key) error {
	exists := clientv3.Compare(clientv3.CreateRevision(t.path(key)), ">", 0)
	deleted, err := t.cache.commit(ctx, []clientv3.Cmp{exists}, t.deleteOps(t.path(key))...)
	if err == nil && !deleted {
		return t.NotFound(key[len(key)-1])
	}
	return err
}

// An Entry is a record, and the rest of its key below the prefix that was listed.
type Entry[T any] struct {
	Name   string
	Record T
}

// List yields the records below a prefix in key order, starting after the given name. It stops at
// the first error.
func (t Table[T]) List(ctx context.Context, prefix Key, after string) iter.Seq2[Entry[T], error] {
	base := t.below(prefix)
	return func(yield func(Entry[T], error) bool) {
		for more := true; more; {
			reply, err := t.cache.read(ctx, base+after+"\x00", clientv3.WithRange(clientv3.GetPrefixRangeEnd(base)), clientv3.WithLimit(largeBatch))
			if err != nil {
				yield(Entry[T]{}, err)
				return
			}
			for _, kv := range reply.Kvs {
				after = strings.TrimPrefix(string(kv.Key), base)
				record, err := t.decode(kv.Key, kv.Value)
				if !yield(Entry[T]{after, record}, err) || err != nil {
					return
				}
			}
			more = reply.More
		}
	}
}

// All returns the records below a prefix as they were at one moment. It is for small records.
func (t Table[T]) All(ctx context.Context, prefix Key) ([]T, error) {
	records, _, err := t.all(ctx, prefix)
	return records, err
}

func (t Table[T]) all(ctx context.Context, prefix Key) (records []T, revision int64, err error) {
	reply, err := t.cache.read(ctx, t.below(prefix), clientv3.WithPrefix())
	if err != nil {
		return nil, 0, err
	}
	for _, kv := range reply.Kvs {
		record, err := t.decode(kv.Key, kv.Value)
		if err != nil {
			return nil, 0, err
		}
		records = append(records, record)
	}
	return records, reply.Header.Revision, nil
}

// Names returns the rest of each key below a prefix.
func (t Table[T]) Names(ctx context.Context, prefix Key) (map[string]bool, error) {
	reply, err := t.cache.read(ctx, t.below(prefix), clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	names := map[string]bool{}
	for _, kv := range reply.Kvs {
		names[strings.TrimPrefix(string(kv.Key), t.below(prefix))] = true
	}
	return names, nil
}

func (t Table[T]) below(prefix Key) string {
	if len(prefix) == 0 {
		return t.prefix
	}
	return t.path(prefix) + "/"
}

// Changes signals soon after the record at key changes, or with an empty key, any in the table.
// It also signals whenever it begins to watch, at first and after a compaction or the loss of a leader,
// so a reader that reads after each signal misses no change. It is silent while etcd cannot be reached.
func (t Table[T]) Changes(ctx context.Context, key Key) <-chan struct{} {
	options := []clientv3.OpOption{clientv3.WithCreatedNotify()}
	if len(key) == 0 {
		options = append(options, clientv3.WithPrefix())
	}
	changed := make(chan struct{}, 1)
	go func() {
		for ctx.Err() == nil && t.cache.client.Ctx().Err() == nil {
			for range t.cache.client.Watch(clientv3.WithRequireLeader(ctx), t.public().path(key), options...) {
				wait.Nudge(changed)
			}
			wait.Sleep(ctx, time.Second)
		}
	}()
	return changed
}
