# Each target installs the Debian packages that it needs, or prints the command that would.

export CGO_ENABLED := 0
export KILN_TEST_VMM ?= qemu

cache := $(or $(KILN_CACHE_DIR),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kiln)
export PATH := $(PATH):$(cache)/tools/bin

need := go run ./internal/doctor/needs
with_sdks := KILN_TEST_SDK=$(cache)/sdk
with_guests := KILN_TEST_GUESTS=1 KILN_TEST_BIN=$(CURDIR)/bin
with_all := $(with_guests) $(with_sdks) KILN_TEST_SLOW=1

# Go's cache does not see every use of bin/kiln, and would repeat an older build's pass.
go_test := test/matched.sh go test -count 1
slow_tests := $(with_all) $(go_test) -v -timeout 60m

.PHONY: help go-version build demo test test-slow test-long test-all test-lab test-lab-short test-soak test-soak-lab test-huge bench bench-lab lint generate
.PHONY: appliance test-appliance test-buildah deb test-install test-examples test-fleet sdks test-sdk test-sdk-lab fuzz soak soak-lab test-api
.PHONY: samples test-console references containment containment-lab containment-binary

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s %s\n", $$1, $$2 }' Makefile

# With GOTOOLCHAIN=auto, an older Go fetches the right one when asked its version here.
go-version:
	@want=$$(awk '$$1 == "go" { print $$2 }' go.mod); \
	have=$$(go env GOVERSION 2>/dev/null | sed 's/^go//'); \
	if [ "$$(printf '%s\n' "$$want" "$$have" | sort -V | head -n 1)" != "$$want" ]; then \
		echo "Kiln needs Go $$want or later, and this machine has $${have:-none that works}; see https://go.dev/doc/install" >&2; \
		exit 1; \
	fi

build: go-version ## Build bin/kiln and bin/kiln-guest
	go build -ldflags='-s -w' -o bin/ ./cmd/...

.PHONY: suites
suites: go-version ## Build the suites that kiln host check runs, beside bin/kiln
	go test -c -vet=off -ldflags='-s -w' -o bin/kiln-conformance ./internal/microvm
	go test -c -vet=off -ldflags='-s -w' -o bin/kiln-containment ./test/e2e

appliance: build suites ## Build the host appliance in dist/appliance, as root; FLAGS go to kiln host build
	@$(need) base kernel
	bin/kiln host build $(FLAGS)

demo: go-version ## Bake the default template and try sandboxes out
	@$(need) run base
	@echo 'Compiling Kiln; the first time takes a minute or two'
	@$(MAKE) --no-print-directory build
	@docs/demo.sh

deb: build suites ## Make the Debian package and the tarball in dist/; VERSION=1.2.3 names them
	go run ./packaging -version '$(VERSION)'

.PHONY: controller images
controller: go-version ## Build bin/kiln-controller, for Kubernetes
	go -C cluster/kubernetes build -ldflags='-s -w' -o $(CURDIR)/bin/ ./cmd/...

images: build controller ## Make the container images in dist/; VERSION=1.2.3 tags them, and REGISTRY=host/path pushes them
	@$(need) base
	go run ./packaging -images -version '$(VERSION)' -push '$(REGISTRY)'

# The race detector needs a C compiler, as the kernel does.
test: go-version ## The quick tests, with real guests; RACE=1 adds the race detector
	@$(need) test $(if $(RACE),kernel)
	@$(MAKE) --no-print-directory build
	@$(MAKE) --no-print-directory --jobs=2 --keep-going quick-e2e quick-packages

.PHONY: quick-e2e quick-packages
quick-e2e:
	$(with_guests) go test -count 1 -vet=off -timeout 30m ./test/e2e
quick-packages:
	$(with_guests) $(if $(RACE),test/race.sh,go test) -count 1 -timeout 30m $$(go list ./... | grep -v '/test/e2e$$')

sdks:
	@test/sdk/install.sh $(cache)/sdk

# Slow tests for which CI has no time, each below what stands in for it there.
# The named crash points, and the simulation:
long := CrashesAtRandomMoments
# The conformance suite's captures of clones:
long := $(long)|ChangingMemoryStaysRight
# The same moves in TestWithS3:
long := $(long)|ASandboxMovesThroughAFolder
# The change of secret in the package cluster:
long := $(long)|FleetChangesItsSecret
# The same operations under a fetch in the simulation:
long := $(long)|LazyStartsAreCaptured
# The first in the lab, and for the second the tests of volumes and of resizing, and the simulation:
long := $(long)|LazyStartsKeepEveryByte|LazyVolumesAndDisksThatGrow
# The tests of fetching and of encrypting in chunkstore, and an appliance's store through an update:
long := $(long)|LazyStartsFetchNothingTwice|UpgradeEncryptsTheStore
# The other tests of Dockerfiles:
long := $(long)|WhatBuildahGives
# The other tests of the lab itself:
long := $(long)|TheLabKeepsBeingInterrupted|KillLeavesNoQEMU
# TestConformanceInSleep, TestASleeperKeepsEveryConnection, and the simulation of sleep:
long := $(long)|ModelClientsSleep|ASleepersTimers|ASleeperTakesEvery|TimerWakesASleeper|SleepsByItsTenant|BenchOfDensity|SleepsInThePlace
# The tests of signing, of logins and of each KMS in their packages, and the tokens of TestE2BNetworkRulesAndSecrets:
long := $(long)|TestCloudAccess|ADisabledKeyLocks|FleetHasOneTrace
# The simulation of pressure, TestAHeldGuestCanDeleteFiles, and the tests of each share:
long := $(long)|NoisyNeighbour|FillsTheDiskLoses|ThatFillTheMemoryLose

test-slow: build sdks ## The slow tests, and those with a real registry, S3, Vault and E2B's SDKs; RUN=regexp
	@$(need) test-all
	@test/tools.sh $(cache)/tools weed vault promtool
	@test/harnesses/install.sh $(cache) harbor inspect
	$(with_all) go run ./test/slow $(if $(RUN),-run '$(RUN)',-skip '$(long)')
	$(if $(RUN),,$(cache)/sdk/bin/node --test node/internal/httpapi/console/screen.test.mjs)

test-long: ## The slow tests that CI leaves out
	$(MAKE) --no-print-directory test-slow RUN='$(long)'

test-all: ## All three tiers: test with RACE=1, test-slow and test-long
	$(MAKE) --no-print-directory --jobs=1 --keep-going test test-slow test-long RACE=1 RUN=

# A process simulates one world at a time, so each processor gets its own share of the seeds.
.PHONY: test-sim test-sim-mutants
test-sim: go-version ## Simulate fleets under faults for SEEDS=10000 seeds from SEED_FROM=1; SEED=N replays one
	go test -c -o bin/sim.test ./node/internal/sim
	seq 0 $$(($$(nproc) - 1)) | xargs -P 0 -I SHARE bin/sim.test -test.run '^Test(Volume)?Seeds$$' -shares $$(nproc) -share SHARE \
		$(if $(SEED),-seed $(SEED) -seeds 1,-seed $(or $(SEED_FROM),1) -seeds $(or $(SEEDS),10000))

test-sim-mutants: go-version ## Take out one safeguard at a time, and have the simulation catch each
	go test -count 1 -v -timeout 30m -run '^TestMutants$$' ./node/internal/sim -mutants

test-fleet: build sdks ## Fleets of real nodes under partitions, deaths and outages, as root; RUN=regexp
	@$(need) test-all
	@test/tools.sh $(cache)/tools weed
	KILN_TEST_FLEET=1 $(slow_tests) -run '^TestFleet.*$(RUN)' ./test/e2e

.PHONY: test-neighbours test-neighbours-lab
test-neighbours: build ## One tenant's noise against another's work on a small host, as root; RUN=regexp picks noises
	@$(need) test-all
	$(slow_tests) -run '^TestNoisyNeighbour$$/$(RUN)' ./test/e2e

test-neighbours-lab: ## The same on Firecracker
	$(MAKE) --no-print-directory test-lab RUN=TestNoisyNeighbour

test-sdk: build sdks ## Only those with E2B's SDKs
	@$(need) test-all
	$(slow_tests) -run '^TestE2B' ./test/e2e

.PHONY: test-harnesses test-workloads test-workloads-lab
test-harnesses: build sdks ## Harbor, Inspect and the other evaluation harnesses, as root; RUN=regexp
	@$(need) test-all
	@test/harnesses/install.sh $(cache) harbor inspect verifiers openai-agents deepagents smolagents
	KILN_TEST_HARNESSES=1 $(with_all) $(go_test) -v -timeout 3h -run '^TestHarness.*$(RUN)' ./test/e2e

test-workloads: build sdks ## Docker, Compose, Java, browsers and the desktop in guests, as root; RUN=regexp, SCREENSHOTS=folder
	@$(need) test-all kernel
	@test/harnesses/install.sh $(cache) desktop
	bin/kiln kernel build
	KILN_TEST_WORKLOADS=1 KILN_TEST_SCREENSHOTS='$(abspath $(SCREENSHOTS))' $(with_all) $(go_test) -v -timeout 3h -run '^TestWorkload.*$(RUN)' ./test/e2e

test-workloads-lab: ## The same on Firecracker
	KILN_TEST_WORKLOADS=1 $(MAKE) --no-print-directory test-lab RUN='^TestWorkload.*$(RUN)'

test-console: build sdks ## The web console in Chromium, as root; SCREENSHOTS=folder keeps pictures
	@$(need) test-all
	KILN_TEST_SCREENSHOTS='$(abspath $(SCREENSHOTS))' $(slow_tests) -run WebConsole ./test/e2e

test-sdk-lab: sdks ## The same on Firecracker
	$(with_sdks) $(MAKE) --no-print-directory test-lab RUN='$(or $(RUN),E2B)'

test-lab: go-version ## The end-to-end suite on real Firecracker; RUN=regexp picks tests
	@$(need) test-all
	@test/tools.sh $(cache)/tools weed
	go run ./test/onfirecracker -run '$(or $(RUN),.)' -skip '$(SKIP)'

# What depends most on the VMM. CI runs these, and the rest, on QEMU too.
short_in_lab := Conformance|RunsPython|TestFork|LaterPauses|ClockIsRight|OutliveTheNode|DeadVMM|TestEgress\b|PooledGuest|WorkingSet|HugePages|LazyStartsKeep|AVolumeOutlives

test-lab-short: ## The part of that which fits in CI
	$(MAKE) --no-print-directory test-lab RUN='$(short_in_lab)'

soaked := NoOutputIsLost|ClockIsRight|RoundsOf|TestFork|RandomNumbers|Generations|SurvivesExhaustion|Concurrent|LazyStartsKeep|InSleep

test-appliance: go-version ## Build, boot, update and install the appliance, as root; RUN=regexp picks tests
	@$(need) test-appliance
	@test/tools.sh $(cache)/tools weed
	@$(MAKE) --no-print-directory build suites
	$(with_guests) KILN_TEST_APPLIANCE=1 $(go_test) -v -timeout 3h -run '$(or $(RUN),.)' ./test/appliance

test-soak: build ## The tests that repeat, at their full counts, on QEMU
	@$(need) test-all
	$(with_guests) KILN_TEST_SLOW=1 KILN_TEST_SOAK=1 test/race.sh -count 1 -v -timeout 3h -run '$(soaked)|RandomMoments' ./test/e2e ./internal/microvm

test-soak-lab: ## The same on Firecracker
	KILN_TEST_SOAK=1 $(MAKE) --no-print-directory test-lab RUN='$(or $(RUN),$(soaked))'

soak: build ## An hour of mixed work, with kills of the node and of VMMs; TIME=10m shortens it
	@$(need) test
	$(with_guests) KILN_TEST_ENDURE=$(or $(TIME),1h) go test -count 1 -v -timeout 0 -run '^TestEndurance$$' ./test/e2e

soak-lab: ## The same on Firecracker, for 30 minutes
	KILN_TEST_ENDURE=$(or $(TIME),30m) $(MAKE) --no-print-directory test-lab RUN=TestEndurance

containment: build containment-binary ## Try the node's guards from inside guests and as other tenants, as root; RUN=regexp picks families
	@$(need) test
	PATH="$(CURDIR)/bin:$$PATH" test/matched.sh dist/kiln-containment -test.run 'TestContainment/($(RUN))'

containment-lab: ## The same on Firecracker, with its jail
	KILN_TEST_CONTAINMENT=1 $(MAKE) --no-print-directory test-lab RUN=TestContainment

containment-binary: suites ## Only build dist/kiln-containment, to run on another host
	install -D bin/kiln-containment dist/kiln-containment

.PHONY: kubernetes test-kubernetes test-kubernetes-quick test-kubernetes-lab bench-kubernetes
kubernetes: build controller sdks
	@$(need) test-all
	@test/tools.sh $(cache)/tools etcd kube-apiserver kubectl helm
	@test -e $(cache)/agent-sandbox/1.0.11 || { $(cache)/sdk/bin/python -m venv $(cache)/agent-sandbox && \
		$(cache)/agent-sandbox/bin/pip install --quiet k8s-agent-sandbox==1.0.11 && touch $(cache)/agent-sandbox/1.0.11; }

kubernetes_tests := cd cluster/kubernetes && $(with_guests) KILN_TEST_KUBERNETES=$(cache)/agent-sandbox/bin/python ../../$(go_test) -timeout 1h

test-kubernetes: kubernetes ## The controller on a real API server, and the node's image in the lab, as root; RUN=regexp
	$(kubernetes_tests) -v -run '$(or $(RUN),.)' $(if $(RUN),./test,./...)

test-kubernetes-quick: kubernetes ## The part of that which fits in CI
	$(kubernetes_tests) -short ./...

test-kubernetes-lab: kubernetes ## Its tests of one node, on Firecracker
	export KILN_TEST_VMM=firecracker; $(kubernetes_tests) -v -run '$(or $(RUN),TestClaims|TestKinds|WhileNoController)' ./test

bench-kubernetes: kubernetes ## Claims a second, beside a controller that never calls Kiln, natively, as root
	$(kubernetes_tests) -run '^$$' -bench . -benchtime 1x ./test

test-api: build sdks ## Have Schemathesis try every route of the OpenAPI document, as root
	@$(need) test-all
	@$(cache)/sdk/bin/python -m venv $(cache)/schemathesis
	@$(cache)/schemathesis/bin/pip install --quiet schemathesis==4.32.5
	KILN_TEST_SCHEMATHESIS=$(cache)/schemathesis/bin/st $(slow_tests) -run Schemathesis ./test/e2e

test-buildah: build ## Compare what some 30 Dockerfiles give with what buildah makes of them
	@$(need) test-all
	$(with_guests) KILN_TEST_SLOW=1 KILN_TEST_BUILDAH=1 $(go_test) -v -timeout 60m -run 'WhatBuildahGives/$(RUN)' ./test/e2e

test-install: build suites ## The package and the guides in the lab, the tarball, go install and Packer's image; RUN=regexp
	@$(need) test-install
	@test/tools.sh $(cache)/tools weed
	$(with_guests) KILN_TEST_INSTALL=1 $(go_test) -v -timeout 2h -run '$(or $(RUN),.)' ./test/install

test-examples: build ## Build and try docs/examples; compiles the tuned kernel if need be
	@$(need) test kernel
	bin/kiln kernel build
	$(with_guests) KILN_TEST_EXAMPLES=1 $(go_test) -v -timeout 2h -run 'Examples/$(RUN)' ./test/e2e

test-huge: go-version ## Convert a 20 GiB image; needs 41 GiB of disk
	@$(need) run
	KILN_TEST_HUGE=1 go test -v -timeout 60m -run Huge ./rootfs

fuzz: go-version ## Fuzz each parser for a minute, or for TIME=10m; RUN=regexp picks
	test/fuzz.sh '$(or $(RUN),.)' '$(or $(TIME),1m)'

bench: build ## kiln bench beside its baselines, and the other benchmarks, on QEMU; RUN=regexp picks
	@$(need) test-all
	@test/tools.sh $(cache)/tools weed
	$(with_guests) $(go_test) -run '^$$' -bench '$(or $(RUN),.)' -benchtime 5x -timeout 2h -p 1 ./test/bench ./test/e2e

.PHONY: bench-host
bench-host: build ## The host's own share, natively, as root; RUN=regexp picks, BEFORE=commit compares
	@$(need) test-all
	KILN_BENCH_BEFORE='$(BEFORE)' $(with_guests) $(go_test) -run '^$$' -bench '$(or $(RUN),.)' -benchtime 1x -timeout 1h ./test/hostbench

bench-lab: go-version ## The end-to-end benchmarks on Firecracker; RUN=regexp picks, BEFORE=commit compares
	@$(need) test-all
	@test/tools.sh $(cache)/tools weed
	test/matched.sh go run ./test/onfirecracker -bench '$(or $(RUN),.)' -before '$(BEFORE)'

lint: go-version ## The linters, on all code
	@$(need) lint
	@test/tools.sh $(cache)/tools golangci-lint ruff mypy biome
	@$(MAKE) --no-print-directory --jobs=2 --output-sync --keep-going lint-go lint-scripts

.PHONY: lint-go lint-scripts
lint-go:
	test/lint-go.sh $(cache)/lint
lint-scripts:
	git grep -lE '^#!.*(ba)?sh$$' | xargs shellcheck
	git ls-files '*.py' | xargs ruff check --no-cache
	biome lint --error-on-warnings
	mypy imagebuild/template/interpreter && mypy --python-version 3.12 integrations/harbor && mypy imagebuild/host/recipe/curtin_hooks.py docs/demo-site.py docs/examples/python/server.py

references: go-version ## Remake api/openapi.json and docs/reference
	KILN_GENERATE=1 go test -p 1 -count 1 -run Generated ./node/internal/httpapi ./cmd/kiln ./test

samples: build ## Record today's formats, routes and flags in test/releases/RELEASE, as root
	$(if $(RELEASE),,$(error Give the release's number, as in RELEASE=2))
	mkdir -p test/releases/$(RELEASE)
	cp api/openapi.json test/releases/$(RELEASE)
	$(with_guests) KILN_TEST_SAMPLES=$(CURDIR)/test/releases/$(RELEASE) go test -count 1 -run 'WriteSamples|CommandsAndFlags' ./cmd/kiln ./test/e2e

generate: references ## The same and, given protoc, the guest protocol
	go generate ./...
