package state

import (
	"context"
	"fmt"
	"iter"
	"maps"
	"reflect"
	"slices"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// rawTable is a Table, whatever its records are.
type rawTable interface {
	Name() string
	newRecord() proto.Message
	putRaw(key string, value []byte) []clientv3.Op
}

// Name is the table's in etcd.
func (t Table[T]) Name() string { return strings.TrimSuffix(strings.TrimPrefix(t.prefix, root), "/") }

func (t Table[T]) newRecord() proto.Message {
	var zero T
	return zero.ProtoReflect().New().Interface()
}

func (t Table[T]) putRaw(key string, value []byte) []clientv3.Op {
	ops := []clientv3.Op{clientv3.OpPut(t.prefix+key, string(value))}
	if t.marks != "" {
		ops = append(ops, clientv3.OpPut(t.marks+key, ""))
	}
	return ops
}

// tables finds them in the Store's fields and methods, so that none can be left out.
func (s *Store) tables() map[string]rawTable {
	all, kind := map[string]rawTable{}, reflect.TypeFor[rawTable]()
	add := func(value reflect.Value) {
		if table, ok := reflect.TypeAssert[rawTable](value); ok {
			all[table.Name()] = table
		}
	}
	for field, value := range reflect.ValueOf(s).Elem().Fields() {
		if field.IsExported() {
			add(value)
		}
	}
	for _, method := range reflect.ValueOf(s).Methods() {
		if t := method.Type(); t.NumIn() == 0 && t.NumOut() == 1 && t.Out(0).Implements(kind) {
			add(method.Call(nil)[0])
		}
	}
	return all
}

// Lasting returns an empty record of each table that a backup has, by the table's name.
func (s *Store) Lasting() map[string]proto.Message {
	records := map[string]proto.Message{}
	for name, table := range s.tables() {
		if !rules[name].passing {
			records[name] = table.newRecord()
		}
	}
	return records
}

// Now returns etcd's present revision.
func (s *Store) Now(ctx context.Context) (int64, error) {
	reply, err := s.cache.read(ctx, formatKey)
	if err != nil {
		return 0, err
	}
	return reply.Header.Revision, nil
}

// Dump yields the records of the lasting tables as they were at a revision, but for those on a lease. It
// stops at the first error, which there is if that revision is compacted meanwhile.
func (s *Store) Dump(ctx context.Context, revision int64) iter.Seq2[*meshv1.BackupRecord, error] {
	return func(yield func(*meshv1.BackupRecord, error) bool) {
		for _, name := range slices.Sorted(maps.Keys(s.Lasting())) {
			rest := prefixSpan(root + name + "/")
			for more := true; more; {
				reply, err := s.cache.read(ctx, rest.from, clientv3.WithRange(rest.to), clientv3.WithRev(revision), clientv3.WithLimit(largeBatch))
				if err != nil {
					yield(nil, err)
					return
				}
				for _, kv := range reply.Kvs {
					rest.from = string(kv.Key) + "\x00"
					if kv.Lease == 0 && !yield(&meshv1.BackupRecord{Table: name, Key: strings.TrimPrefix(string(kv.Key), root+name+"/"), Value: kv.Value}, nil) {
						return
					}
				}
				more = reply.More
			}
		}
	}
}

// Load stores records in their order, over any that there are. It is not one transaction.
func (s *Store) Load(ctx context.Context, records []*meshv1.BackupRecord) error {
	const maxOps, maxBytes = 100, 1 << 20
	tables := s.tables()
	for len(records) > 0 {
		var ops []clientv3.Op
		for size := 0; len(records) > 0 && len(ops) < maxOps; records = records[1:] {
			r := records[0]
			if size += proto.Size(r); size > maxBytes && len(ops) > 0 {
				break
			}
			if tables[r.GetTable()] == nil {
				return fmt.Errorf("there is no table %.64q", r.GetTable())
			}
			ops = append(ops, tables[r.GetTable()].putRaw(r.GetKey(), r.GetValue())...)
		}
		if _, err := s.cache.commit(ctx, nil, ops...); err != nil {
			return err
		}
	}
	return nil
}
