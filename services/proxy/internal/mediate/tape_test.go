package mediate

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
)

// There are more bodies than copies, and the caller's buffer changes as soon as each write returns.
func TestLargeBodiesAreHashedWholeAndInOrder(t *testing.T) {
	var bodies sync.WaitGroup
	for seed := range byte(40) {
		bodies.Go(func() {
			source := rand.NewChaCha8([32]byte{seed})
			var body tape
			want, buffer := sha256.New(), make([]byte, bufferSize+100)
			for body.size() < 3*largeBody {
				piece := buffer[:[]int{1, 1500, bufferSize, bufferSize, len(buffer)}[source.Uint64()%5]]
				_, _ = source.Read(piece)
				want.Write(piece)
				_, _ = body.Write(piece)
				clear(piece)
			}
			if got := body.proto("body"); got.GetSha256() != fmt.Sprintf("%x", want.Sum(nil)) || got.GetSize() != uint64(body.size()) {
				t.Errorf("body %d, of %d bytes, is recorded as %d with the hash %s", seed, body.size(), got.GetSize(), got.GetSha256())
			}
		})
	}
	bodies.Wait()
}
