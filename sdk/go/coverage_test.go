package firebreak_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

var check = testenv.Check

// word is every text that a method is given: a name, a local file's path and a passphrase.
const word = "some-long-enough-word"

// publicMethods returns every RPC of the public API, by its path.
func publicMethods() map[string]protoreflect.MethodDescriptor {
	all := map[string]protoreflect.MethodDescriptor{}
	protoregistry.GlobalFiles.RangeFilesByPackage("firebreak.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				method := service.Methods().Get(j)
				all["/"+string(service.FullName())+"/"+string(method.Name())] = method
			}
		}
		return true
	})
	return all
}

// A fake takes the server's place in a client's interceptors, so that every method can be tried, those that
// purge and rotate too. It notes each call, gives each list two pages of one item, and refuses streams.
type fake struct {
	sync.Mutex
	calls []string
	// failSecond refuses each list's second page.
	failSecond bool
	// nilRequests has nil passed for each message that a method takes.
	nilRequests bool
}

var errRefused = status.Error(codes.Aborted, "the fake refuses")

// note refuses a method's fourth call, which ends those that poll.
func (f *fake) note(rpc string) error {
	f.Lock()
	defer f.Unlock()
	if f.calls = append(f.calls, rpc); len(f.calls) > 3 {
		return errRefused
	}
	return nil
}

func (f *fake) unary(_ context.Context, rpc string, request, response any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, _ ...grpc.CallOption) error {
	req, reply := request.(proto.Message).ProtoReflect(), response.(proto.Message).ProtoReflect() //nolint:forcetypeassert // As all are.
	asked, fields := req.Descriptor().Fields(), reply.Descriptor().Fields()
	if err := f.note(rpc); err != nil || !paged(reply.Descriptor()) {
		return err
	}
	for i := range fields.Len() {
		if field := fields.Get(i); field.IsList() && field.Message() != nil {
			reply.Mutable(field).List().AppendMutable()
		}
	}
	token, second := fields.ByName("next_page_token"), false
	if token != nil {
		if second = req.Get(asked.ByName("page_token")).String() == "second"; !second {
			reply.Set(token, protoreflect.ValueOf("second"))
		}
	} else {
		second = req.Get(asked.ByName("after_id")).Uint() == 7
		reply.Set(fields.ByName("cursor"), protoreflect.ValueOf(uint64(7)))
		reply.Set(fields.ByName("more"), protoreflect.ValueOf(!second))
	}
	if second && f.failSecond {
		return errRefused
	}
	return nil
}

func (f *fake) stream(_ context.Context, _ *grpc.StreamDesc, _ *grpc.ClientConn, rpc string, _ grpc.Streamer, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	_ = f.note(rpc)
	return nil, errRefused
}

func (f *fake) connect(t *testing.T) *firebreak.Client {
	t.Helper()
	t.Setenv("FIREBREAK_CA", "")
	client, err := firebreak.Connect(firebreak.Config{Address: "nowhere.test:1", Token: word, DataDir: t.TempDir(), DialOptions: []grpc.DialOption{
		grpc.WithUnaryInterceptor(f.unary), grpc.WithStreamInterceptor(f.stream),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return nil, errRefused }),
	}})
	check(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

func paged(reply protoreflect.MessageDescriptor) bool {
	return reply.Fields().ByName("next_page_token") != nil || reply.Fields().ByName("cursor") != nil
}

// argument makes one that is good enough for a method to get as far as its call.
func argument(t *testing.T, kind reflect.Type) reflect.Value {
	for _, value := range []any{word, []byte(word), t.Context(), &bytes.Buffer{}} {
		if reflect.TypeOf(value).AssignableTo(kind) {
			return reflect.ValueOf(value)
		}
	}
	switch {
	case kind == reflect.TypeFor[io.ReadSeeker]():
		var file bytes.Buffer
		sealed, err := backup.Encrypt(&file, []byte(word))
		check(t, err)
		contents, err := backup.NewWriter(sealed, &meshv1.BackupHeader{Id: word})
		check(t, err)
		check(t, errors.Join(contents.Close(), sealed.Close()))
		return reflect.ValueOf(bytes.NewReader(file.Bytes()))
	case kind == reflect.TypeFor[net.Listener]():
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		check(t, listener.Close())
		return reflect.ValueOf(listener)
	case kind.Kind() == reflect.Pointer:
		return reflect.New(kind.Elem())
	}
	return reflect.Zero(kind)
}

// An outcome is what one method did.
type outcome struct {
	method reflect.Method
	calls  []string
	// For an iterator: how many items it yielded, and the error after them.
	items int
	err   error
}

func (o outcome) iterates() bool {
	return o.method.Type.NumOut() == 1 && o.method.Type.Out(0).CanSeq2()
}

// hasStream reports whether it takes a stream of the first type, or returns one of the second.
func (o outcome) hasStream(taken, returned reflect.Type) bool {
	return slices.ContainsFunc(slices.Collect(o.method.Type.Ins()), func(in reflect.Type) bool { return in.Implements(taken) }) ||
		slices.ContainsFunc(slices.Collect(o.method.Type.Outs()), func(out reflect.Type) bool { return out.Implements(returned) })
}

// try calls a method, and takes up to limit items from an iterator.
func try(t *testing.T, f *fake, method reflect.Method, limit int) outcome {
	t.Chdir(t.TempDir())
	if method.Name == "CopyIn" {
		check(t, os.WriteFile(word, nil, 0o600))
	}
	args := []reflect.Value{reflect.ValueOf(f.connect(t))}
	for i := 1; i < method.Type.NumIn() && (i < method.Type.NumIn()-1 || !method.Type.IsVariadic()); i++ {
		if kind := method.Type.In(i); f.nilRequests && kind.Implements(reflect.TypeFor[proto.Message]()) {
			args = append(args, reflect.Zero(kind))
		} else {
			args = append(args, argument(t, kind))
		}
	}
	o, results := outcome{method: method}, method.Func.Call(args)
	if o.iterates() {
		if len(f.calls) > 0 {
			t.Errorf("%s made a call before its loop", method.Name)
		}
		for _, failure := range results[0].Seq2() {
			if o.err != nil {
				t.Errorf("%s went on after an error", method.Name)
			}
			if o.err, _ = failure.Interface().(error); o.err == nil {
				if o.items++; o.items == limit {
					break
				}
			}
		}
	} else if stream, ok := results[0].Interface().(io.WriteCloser); ok && !results[0].IsNil() {
		o.err = stream.Close()
	}
	o.calls = f.calls
	return o
}

const unlimited = -1

func TestTheSDKCoversThePublicAPI(t *testing.T) {
	callers := map[string][]outcome{}
	for method := range reflect.TypeFor[*firebreak.Client]().Methods() {
		o := try(t, &fake{}, method, unlimited)
		for _, rpc := range slices.Compact(slices.Clone(o.calls)) {
			callers[rpc] = append(callers[rpc], o)
		}
	}
	all, reader, writer := publicMethods(), reflect.TypeFor[io.Reader](), reflect.TypeFor[io.Writer]()
	for rpc := range callers {
		if all[rpc] == nil { // This also notices a walk that finds nothing.
			t.Errorf("%s is called, and is not public", rpc)
		}
	}
	for rpc, method := range all {
		need := func(applies bool, what string, does func(outcome) bool) {
			if applies && !slices.ContainsFunc(callers[rpc], does) {
				t.Errorf("%s needs a method of Client %s", rpc, what)
			}
		}
		need(true, "that calls it", func(outcome) bool { return true })
		need(paged(method.Output()), "that yields every page", func(o outcome) bool {
			return o.iterates() && len(o.calls) == 2 && o.items >= 2 && o.err == nil
		})
		need(method.IsStreamingServer(), "with an iterator or an io stream for its replies", func(o outcome) bool {
			return (o.iterates() && errors.Is(o.err, errRefused)) || o.hasStream(writer, reader)
		})
		need(method.IsStreamingClient(), "with an io stream for its requests", func(o outcome) bool { return o.hasStream(reader, writer) })
	}
}

func TestANilRequestIsAnEmptyOne(t *testing.T) {
	for method := range reflect.TypeFor[*firebreak.Client]().Methods() {
		empty, none := try(t, &fake{}, method, unlimited), try(t, &fake{nilRequests: true}, method, unlimited)
		if !slices.Equal(none.calls, empty.calls) {
			t.Errorf("%s calls %v with nil, and %v with an empty request", method.Name, none.calls, empty.calls)
		}
	}
}

func TestEveryServiceHasItsGeneratedClient(t *testing.T) {
	have := map[string]bool{}
	for field, value := range reflect.ValueOf((&fake{}).connect(t)).Elem().Fields() {
		have[field.Type.Name()] = field.IsExported() && !value.IsZero()
	}
	for _, method := range publicMethods() {
		if name := string(method.Parent().Name()) + "Client"; !have[name] {
			t.Errorf("no field of Client holds a %s", name)
		}
	}
}

func TestListsEndWithTheirLoopOrWithAnError(t *testing.T) {
	all, tried := publicMethods(), []string{}
	for method := range reflect.TypeFor[*firebreak.Client]().Methods() {
		if !(outcome{method: method}).iterates() {
			continue
		}
		left := try(t, &fake{}, method, 1)
		if !paged(all[left.calls[0]].Output()) {
			continue
		}
		if tried = append(tried, method.Name); len(left.calls) != 1 {
			t.Errorf("%s made %d calls for one item", method.Name, len(left.calls))
		}
		if cut := try(t, &fake{failSecond: true}, method, unlimited); cut.items == 0 || !errors.Is(cut.err, errRefused) {
			t.Errorf("without its second page, %s gave %d items and the error %v", method.Name, cut.items, cut.err)
		}
	}
	if !slices.Contains(tried, "ListSandboxes") || !slices.Contains(tried, "Callbacks") {
		t.Errorf("only these were tried: %s", strings.Join(tried, " "))
	}
}
