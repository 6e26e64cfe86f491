// Package coding undoes the Content-Encoding of a recorded body, which may be cut short or hostile.
package coding

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

// What a target sends may be made to expand without end.
const (
	maxDecoded = 1 << 20
	maxCodings = 3
	// maxWindow is the most that RFC 9659 lets Zstandard need in HTTP.
	maxWindow = 8 << 20
)

// Listed returns the codings that the values of Content-Encoding name, in the order in which they were applied.
func Listed(values []string) []string {
	codings := strings.Fields(strings.ToLower(strings.ReplaceAll(strings.Join(values, " "), ",", " ")))
	return slices.DeleteFunc(codings, func(coding string) bool { return coding == "identity" })
}

// Decode returns as much as it can, up to 1 MiB, and what stopped it.
func Decode(data []byte, codings []string) (_ []byte, stopped error) {
	if len(codings) > maxCodings {
		return nil, fmt.Errorf("it has more than %d encodings", maxCodings)
	}
	for _, coding := range slices.Backward(codings) {
		r, err := decoder(coding, data)
		if err != nil {
			return nil, err
		}
		data, err = io.ReadAll(io.LimitReader(r, maxDecoded+1))
		r.Close()
		if len(data) > maxDecoded {
			data, err = data[:maxDecoded], errors.New("it is too large")
		}
		if stopped == nil {
			stopped = err
		}
	}
	return data, stopped
}

func decoder(coding string, data []byte) (io.ReadCloser, error) {
	switch coding {
	case "gzip", "x-gzip":
		return gzip.NewReader(bytes.NewReader(data))
	case "deflate":
		if r, err := zlib.NewReader(bytes.NewReader(data)); err == nil {
			return r, nil
		}
		return flate.NewReader(bytes.NewReader(data)), nil // Some servers leave out zlib's wrapping.
	case "br":
		return io.NopCloser(brotli.NewReader(bytes.NewReader(data))), nil
	case "zstd":
		r, err := zstd.NewReader(bytes.NewReader(data), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return r.IOReadCloser(), nil
	}
	return nil, fmt.Errorf("%.40q is not a known encoding", coding)
}
