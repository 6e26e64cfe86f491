package test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// These helpers drive Chromium, on the lab's Host.

// A browser is one tab.
type browser struct {
	t   *testing.T
	ctx context.Context //nolint:containedctx // That is how chromedp names a tab.
	*tabLog
}

// A tabLog is what a tab has asked for, and what its scripts and its content policy have complained of.
type tabLog struct {
	mu               sync.Mutex
	urls, complaints []string
}

func (l *tabLog) note(event any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch e := event.(type) {
	case *network.EventRequestWillBeSent:
		l.urls = append(l.urls, e.Request.URL)
	case *runtime.EventExceptionThrown:
		l.complaints = append(l.complaints, (&chromedp.ExceptionError{ExceptionDetails: e.ExceptionDetails}).Error())
	case *log.EventEntryAdded:
		if e.Entry.Level == "error" && e.Entry.Source != "network" {
			l.complaints = append(l.complaints, e.Entry.Text)
		}
	}
}

func (l *tabLog) take() (urls, complaints []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	urls, complaints, l.urls, l.complaints = l.urls, l.complaints, nil, nil
	return urls, complaints
}

// browser starts one that asks no resolver, and finds every name under loopback.test at 127.0.0.1.
func (w *world) browser(t *testing.T, more ...chromedp.ExecAllocatorOption) browser {
	t.Helper()
	if _, err := exec.LookPath("chromium"); err != nil {
		t.Skip("needs chromium; `make setup` installs it on Debian")
	}
	nsenter, err := exec.LookPath("nsenter")
	check(t, err)
	allocator, stop := chromedp.NewExecAllocator(context.Background(), slices.Concat(chromedp.DefaultExecAllocatorOptions[:], []chromedp.ExecAllocatorOption{
		chromedp.ExecPath("chromium"), chromedp.DisableGPU, chromedp.StartTimeout(patience), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("host-resolver-rules", "MAP *.loopback.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 192.0.2.*"),
		chromedp.Env("DBUS_SYSTEM_BUS_ADDRESS=disabled:", "DBUS_SESSION_BUS_ADDRESS=disabled:", "HOME="+w.dir),
		chromedp.ModifyCmdFunc(func(cmd *exec.Cmd) {
			cmd.Path, cmd.Args = nsenter, append([]string{"nsenter", fmt.Sprintf("--net=/proc/%d/fd/%d", os.Getpid(), w.Host.FD())}, cmd.Args...)
			cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		}),
	}, more)...)
	t.Cleanup(stop)
	return browser{t: t, ctx: allocator}.tab()
}

// tab opens another, with the same cookies.
func (b browser) tab() browser {
	b.t.Helper()
	b.tabLog = &tabLog{}
	ctx, closeTab := chromedp.NewContext(b.ctx, chromedp.WithListener(b.note))
	b.t.Cleanup(closeTab)
	b.ctx = ctx
	check(b.t, chromedp.Do(ctx, chromedp.EmulateViewport(1440, 860)))
	return b
}

// in returns the same tab, for a subtest.
func (b browser) in(t *testing.T) browser {
	b.t = t
	return b
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	if err := chromedp.Do(ctx, steps...); err != nil {
		b.t.Fatalf("%v\n%s", err, b.state())
	}
}

func (b browser) evaluate(script string) (string, error) {
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	return chromedp.Run(ctx, chromedp.Evaluate[string]("(async () => String(await ("+script+")))()", chromedp.EvalAwaitPromise))
}

func (b browser) state() string {
	page, _ := b.evaluate("document.body.innerText")
	b.mu.Lock()
	defer b.mu.Unlock()
	return fmt.Sprintf("complaints: %q\nthe page:\n%.3000s", b.complaints, page)
}

// value returns that of an expression, as text.
func (b browser) value(format string, args ...any) string {
	b.t.Helper()
	text, err := b.evaluate(fmt.Sprintf(format, args...))
	check(b.t, err)
	return text
}

// await waits until an expression is true.
func (b browser) await(format string, args ...any) {
	b.t.Helper()
	script := fmt.Sprintf(format, args...)
	eventually(b.t, func() error {
		if got, err := b.evaluate("Boolean(" + script + ")"); got != "true" {
			return fmt.Errorf("%s is not true (%w)\n%s", script, err, b.state())
		}
		return nil
	})
}

// see waits until there is an element that has each text.
func (b browser) see(selector string, texts ...string) {
	b.t.Helper()
	b.await("%s", element(selector, texts...))
}

func element(selector string, texts ...string) string {
	return fmt.Sprintf("[...document.querySelectorAll(%q)].find(e => %s.every(text => e.textContent.includes(text)))", selector, words(append(texts, "")...))
}

// click uses the mouse on the first such element, once there is one.
func (b browser) click(selector string, texts ...string) {
	b.t.Helper()
	b.see(selector, texts...)
	var x, y float64
	_, err := fmt.Sscan(b.value("(e => (e.scrollIntoView({block: 'nearest'}), (r => `${r.x + r.width/2} ${r.y + r.height/2}`)(e.getBoundingClientRect())))(%s)", element(selector, texts...)), &x, &y)
	check(b.t, err)
	b.do(chromedp.MouseClickXY(x, y))
}

// press sends each character with its key, as a keyboard does. chromedp's own would type it even if the page took the key.
func (b browser) press(keys string) {
	b.t.Helper()
	for _, key := range keys {
		events := kb.Encode(key)
		down, up := events[0], events[len(events)-1]
		down.Text = events[1].Text
		for _, event := range []*input.DispatchKeyEventParams{down, up} {
			_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, *event)
			check(b.t, err)
		}
	}
}

func (b browser) open(url string) {
	b.t.Helper()
	b.do(chromedp.Navigate("about:blank"), chromedp.Navigate(url))
}

// goTo changes the fragment, and loads nothing.
func (b browser) goTo(format string, args ...any) {
	b.t.Helper()
	b.value("location.hash = %q", fmt.Sprintf(format, args...))
}

// photograph saves the page in build/screenshots, if someone has made that directory to look at them.
func (b browser) photograph(name string) {
	b.t.Helper()
	dir := filepath.Join(string(testenv.Prefix()), "build", "screenshots")
	if _, err := os.Stat(dir); err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	picture, err := chromedp.Run(ctx, chromedp.CaptureScreenshot())
	check(b.t, err)
	check(b.t, os.WriteFile(filepath.Join(dir, name+".png"), picture, 0o644))
}

// keptTo fails unless the tab has asked for nothing but an origin's since the last call, and has had no complaint.
func (b browser) keptTo(origin string) {
	b.t.Helper()
	urls, complaints := b.take()
	equal(b.t, "whether it asked for anything", len(urls) > 0, true)
	for _, url := range urls {
		if !strings.HasPrefix(url, origin+"/") && url != "about:blank" {
			b.t.Errorf("the page asked for %s", url)
		}
	}
	for _, complaint := range complaints {
		b.t.Errorf("the browser complained: %s", complaint)
	}
}
