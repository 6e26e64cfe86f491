SHELL := bash
export PATH := $(CURDIR)/build/go/bin:$(PATH):/usr/sbin:/sbin
export CGO_ENABLED := 0

TOOLS := build/tools
GENERATORS := $(TOOLS)/buf $(TOOLS)/protoc-gen-go $(TOOLS)/protoc-gen-go-grpc $(TOOLS)/printvalidate
API_REFERENCE = $(TOOLS)/buf build --path proto/firebreak/v1 -o - | go run -trimpath -buildvcs=false ./tools/apidoc

.PHONY: setup demo demo-cluster test test-long soak test-firecracker bench deb verify generate api-baseline clean

setup: ## Install what is missing; build bin/firebreak and the base image.
	@scripts/setup.sh

# Set-up runs once, so it can leave out the tests' programs only if every goal is a demo or the package.
ifeq ($(filter-out demo demo-cluster deb,$(MAKECMDGOALS)),)
demo demo-cluster deb: export FIREBREAK_SETUP := demo
endif

demo: setup ## Run a scoped scan from a microVM, in a lab with no uplink.
	@mkdir -p build/demo
	@bin/firebreak demo --keep build/demo

demo-cluster: setup ## Start three hosts in that lab, and fork a sandbox across them.
	@bin/firebreak demo --cluster

test: setup ## One small case of every promise. RUN=Pattern picks tests.
	@scripts/test.sh '$(RUN)'

test-long: setup ## The same tests at full size.
	@scripts/install-deploy-programs.sh --long
	@FIREBREAK_TEST_LONG=1 scripts/test.sh '$(RUN)'

soak: setup ## Thirty minutes of load and faults on three hosts. SEED=2 gives others; FOR=5m is shorter.
	@FIREBREAK_TEST_SOAK='$(or $(FOR),30m)' FIREBREAK_TEST_SEED='$(SEED)' scripts/test.sh '^TestSoak$$'
	@sed -n 's/^ *soak_test.go:[0-9]*: //p' build/test.log

test-firecracker: setup ## The VM layer's tests on Firecracker.
	@scripts/test-firecracker.sh

bench: setup ## Write bench.json. ONLY=create picks a measure, and ONLY=others those with no target; PROFILES=dir keeps profiles.
	@scripts/bench.sh -only '$(ONLY)' -profiles '$(PROFILES)'

deb: setup ## Write the Debian package, build/deb/firebreak.deb.
	@scripts/build-deb.sh

verify: setup $(GENERATORS) $(TOOLS)/golangci-lint ## Run the linters, and check generated code and the API.
	@scripts/verify.sh
	@$(API_REFERENCE) | diff -u docs/reference/api.md - || { echo 'docs/reference/api.md is out of date; run `make generate`' >&2; exit 1; }

generate: $(GENERATORS) ## Regenerate gen/ and docs/reference/ after changing proto/ or the CLI's help.
	$(TOOLS)/printvalidate >third_party/protovalidate/buf/validate/validate.proto
	$(TOOLS)/buf format --write proto
	$(TOOLS)/buf generate
	$(API_REFERENCE) >build/api.md && mv build/api.md docs/reference/api.md
	FIREBREAK_TEST_PREFIX='$(CURDIR)' go test -trimpath -count=1 ./cmd/firebreak/internal/cli -run Reference -update
	scripts/generate-python.sh

api-baseline: $(TOOLS)/buf ## Make proto/ as it is the API that later changes may not break.
	@scripts/check-api.sh --accept

clean:
	rm -rf bin build share libexec bench.json

# env, because make finds a simple command on its own PATH rather than on the exported one.
BUILD_TOOL = env GOWORK=off go -C $(<D) build -buildvcs=false -o $(CURDIR)/$@

$(TOOLS)/buf: tools/proto/go.mod | setup
	$(BUILD_TOOL) github.com/bufbuild/buf/cmd/buf
$(TOOLS)/protoc-gen-go-grpc: tools/proto/go.mod | setup
	$(BUILD_TOOL) google.golang.org/grpc/cmd/protoc-gen-go-grpc
$(TOOLS)/printvalidate: tools/proto/go.mod tools/proto/printvalidate/main.go | setup
	$(BUILD_TOOL) ./printvalidate
$(TOOLS)/protoc-gen-go: go.mod | setup
	$(BUILD_TOOL) google.golang.org/protobuf/cmd/protoc-gen-go
$(TOOLS)/golangci-lint: tools/lint/go.mod | setup
	$(BUILD_TOOL) github.com/golangci/golangci-lint/v2/cmd/golangci-lint
