// Package routes turns what describes a virtual service (an OpenAPI document, a HAR recording or a
// written list) into one list of routes, and chooses from that list the answer to a request. It does
// no I/O, so a document can name nothing for it to open or fetch.
package routes

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// The formats that a list can be made from.
const (
	OpenAPI = "openapi"
	HAR     = "har"
	Written = "routes"
)

const (
	// version is that of the encoded list.
	version = 1

	// MaxDocumentBytes lets a document fit in one call to the API, beside its engagement file.
	MaxDocumentBytes = 8 << 20
	// MaxListBytes lets an encoded list fit in one call to the listener.
	MaxListBytes = 15 << 20
	// MaxRoutes bounds the search for each request.
	MaxRoutes = 20000
	// maxWeight bounds a table's memory, and with that the work of a search.
	maxWeight = 48 << 20
)

var (
	errTooLarge = fmt.Errorf("the service's responses come to more than %d MiB", MaxListBytes>>20)
	errTooHeavy = fmt.Errorf("the service's routes would take more than %d MiB of memory", maxWeight>>20)
	errTooMany  = fmt.Errorf("the service has more than %d routes", MaxRoutes)
)

// A List is a virtual service's routes, encoded for the listener.
type List struct {
	Format string
	Count  int
	Data   []byte
	// Weight is about how many bytes of memory its Table takes.
	Weight int
	// Notices say where it may not answer as its document seems to.
	Notices []string
}

// Digest names an encoded list.
func Digest(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:])
}

// A builder collects routes, within the limits.
type builder struct {
	list   *meshv1.RouteList
	bodies map[[sha256.Size]byte]uint32
	size   int
	// overhead is the weight beyond size.
	overhead int
}

func newBuilder(format string) *builder {
	return &builder{list: &meshv1.RouteList{Version: version, Format: format}, bodies: map[[sha256.Size]byte]uint32{}}
}

// body returns the number by which a response refers to data.
func (b *builder) body(data []byte) uint32 {
	sum := sha256.Sum256(data)
	if len(data) > 0 && b.bodies[sum] == 0 {
		if b.size += len(data); b.size <= MaxListBytes {
			b.list.Bodies = append(b.list.Bodies, data)
			b.bodies[sum] = uint32(len(b.list.GetBodies()))
		}
	}
	return b.bodies[sum]
}

func (b *builder) add(route *meshv1.VirtualRoute) error {
	if len(b.list.GetRoutes()) == MaxRoutes {
		return errTooMany
	}
	if b.size += proto.Size(route); b.size > MaxListBytes {
		return errTooLarge
	}
	if b.overhead += overheadOf(route); b.size+b.overhead > maxWeight {
		return errTooHeavy
	}
	b.list.Routes = append(b.list.Routes, route)
	return nil
}

func overheadOf(route *meshv1.VirtualRoute) int {
	const ofRoute, ofResponse, ofPiece = 256, 128, 48
	pieces := 0
	for _, path := range append([]string{route.GetPath()}, route.GetBases()...) {
		pieces += 1 + piecesIn(path)
	}
	for _, response := range route.GetResponses() {
		pieces += len(response.GetHeaders())
	}
	return ofRoute + ofResponse*len(route.GetResponses()) + ofPiece*pieces
}

func (b *builder) finish() (*List, error) {
	data, err := proto.MarshalOptions{Deterministic: true}.Marshal(b.list)
	return &List{Format: b.list.GetFormat(), Count: len(b.list.GetRoutes()), Data: data, Weight: len(data) + b.overhead}, err
}

// connectionHeaders are about one connection or one encoding of a body, so the listener sets its own.
var connectionHeaders = []string{
	"connection", "content-length", "keep-alive", "proxy-authenticate", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade",
}

// header returns "Name: value", if a route may send that.
func header(name, value string) (string, error) {
	switch {
	case !httpguts.ValidHeaderFieldName(name):
		return "", fmt.Errorf("%.80q is not the name of a header", name)
	case slices.Contains(connectionHeaders, strings.ToLower(name)):
		return "", fmt.Errorf("the header %s is the server's to set", name)
	case !httpguts.ValidHeaderFieldValue(value):
		return "", fmt.Errorf("the header %s must be one line of text", name)
	}
	return http.CanonicalHeaderKey(name) + ": " + strings.ToValidUTF8(strings.TrimSpace(value), "?"), nil
}

func isFinal(status int) bool { return status >= 200 && status <= 599 }
