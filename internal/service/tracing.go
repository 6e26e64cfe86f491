package service

import (
	"cmp"
	"context"
	"crypto/x509"
	"log/slog"
	"os"
	"strings"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/sdk/resource"
	"go.opentelemetry.io/otel/sdk/trace"
	"golang.org/x/time/rate"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/tracing"
)

// startTracing sends spans by OTLP over gRPC if OpenTelemetry's own variables name an endpoint.
// Otherwise nothing is sent anywhere. The SDK reads the others: the sampler's, the batcher's and the resource's.
func startTracing(ctx context.Context, id pki.Identity) (stop func(), err error) {
	if os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT") == "" && os.Getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") == "" {
		return func() {}, nil
	}
	if strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true") || os.Getenv("OTEL_TRACES_EXPORTER") == "none" {
		return func() {}, nil
	}
	if protocol := cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"), os.Getenv("OTEL_EXPORTER_OTLP_PROTOCOL"), "grpc"); protocol != "grpc" {
		slog.Warn("sending no traces: OpenTelemetry's variables name a protocol other than grpc", "protocol", protocol)
		return func() {}, nil
	}
	complain := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { complain.Do(func() { slog.Warn("tracing has a fault", "error", err) }) }))
	_, _ = x509.SystemCertPool() // Loads the host's CAs while they are still in reach.
	exporter, err := otlptracegrpc.New(ctx)
	if err != nil {
		return nil, err
	}
	provider := trace.NewTracerProvider(trace.WithBatcher(exporter), trace.WithResource(resource.NewSchemaless(
		attribute.String("service.name", "firebreak-"+string(id.Role)),
		attribute.String("service.instance.id", id.Instance),
	)))
	otel.SetTracerProvider(tracing.OursAlone(provider))
	return func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
		defer cancel()
		_ = provider.Shutdown(ctx)
	}, nil
}
