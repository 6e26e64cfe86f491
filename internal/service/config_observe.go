package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"time"

	"github.com/firebreak-dev/firebreak/internal/tracing"
)

// MetricsConfig is for /metrics, /readyz and /livez, which are plain HTTP and ask for no token. Without Listen there are none.
type MetricsConfig struct {
	Listen string `yaml:"listen,omitempty"`
}

func (c MetricsConfig) check() error {
	if _, _, err := net.SplitHostPort(c.Listen); err != nil && c.Listen != "" {
		return fmt.Errorf("metrics.listen must be an address and a port, such as 127.0.0.1:9464, and is %.200q", c.Listen)
	}
	return nil
}

// listen returns nil if there is nothing to listen on.
func (c MetricsConfig) listen(ctx context.Context) (listener net.Listener, err error) {
	if c.Listen != "" {
		if listener, err = new(net.ListenConfig).Listen(ctx, "tcp", c.Listen); err != nil {
			err = fmt.Errorf("metrics.listen: %w", err)
		}
	}
	return listener, err
}

// LogConfig is for what a service writes to its standard error.
type LogConfig struct {
	// Level is debug, info, warn or error: by default info. LogVariable overrides it.
	Level string `yaml:"level,omitempty"`
	// Format is by default LogJSON.
	Format string `yaml:"format,omitempty"`
}

// The formats, and the variable for the level.
const (
	LogJSON, LogText = "json", "text"
	LogVariable      = "FIREBREAK_LOG"
)

func parseLevel(where, text string) (level slog.Level, err error) {
	if level.UnmarshalText([]byte(cmp.Or(text, "info"))) != nil {
		err = fmt.Errorf("%s must be debug, info, warn or error, and is %.200q", where, text)
	}
	return level, err
}

func (c LogConfig) check() error {
	if c.Format != "" && c.Format != LogJSON && c.Format != LogText {
		return fmt.Errorf("log.format must be json or text, and is %.200q", c.Format)
	}
	_, err := parseLevel("log.level", c.Level)
	return err
}

// Logger returns the logger of a service.
func (c LogConfig) Logger(to io.Writer, service string) (*slog.Logger, error) {
	level, err := parseLevel(LogVariable, cmp.Or(os.Getenv(LogVariable), c.Level))
	if err != nil {
		return nil, err
	}
	options := &slog.HandlerOptions{Level: level}
	var handler slog.Handler = slog.NewJSONHandler(to, options)
	if c.Format == LogText {
		handler = slog.NewTextHandler(to, options)
	}
	return slog.New(tracing.InLogs(handler)).With("service", service), nil
}

// ShutdownConfig is for when a service is asked to stop.
type ShutdownConfig struct {
	// Delay is how long it goes on serving once it says that it is not ready, for a load balancer to notice.
	Delay time.Duration `yaml:"delay,omitempty"`
	// Timeout is how long calls in progress then have to finish. Its spool has as long again.
	Timeout time.Duration `yaml:"timeout,omitempty"`
}

func (c ShutdownConfig) check() error {
	if c.Delay < 0 || c.Timeout <= 0 || max(c.Delay, c.Timeout) > time.Hour {
		return errors.New("shutdown.timeout must be above 0 and shutdown.delay at least 0, and each at most 1h")
	}
	return nil
}
