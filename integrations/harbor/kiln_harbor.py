"""Runs Harbor's tasks in Kiln's sandboxes: harbor run --env kiln_harbor:KilnEnvironment

It calls the program `kiln`, which finds its node as usual. Unlike Harbor's provider for E2B, it
builds a Dockerfile as Docker does, brings a task's Compose services up, and sizes the disk.
"""

import asyncio
import json
import math
import os
import re
import shutil
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any, override

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition
from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.models.task.config import NetworkMode, NetworkPolicy

MAIN = "main"
PATIENT = ("--wait-for-room", "1h")
# Docker's own share of a sandbox with services.
ENGINE_MB = 512
# kiln's statuses for a command that timed out, and for one that it could not see to its end.
TIMED_OUT, FAILED = 124, 125


class KilnError(RuntimeError):
    """The sandbox has failed, and not the task: the trial must not be scored."""


async def run(*args: str, env: dict[str, str] | None = None) -> ExecResult:
    process = await asyncio.create_subprocess_exec(
        "kiln", *args, env=env, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.PIPE
    )
    try:
        stdout, stderr = await process.communicate()
    except asyncio.CancelledError:
        process.terminate()  # which ends what it has begun on the node
        await process.wait()
        raise
    return ExecResult(stdout=stdout.decode(errors="replace"), stderr=stderr.decode(errors="replace"), return_code=process.returncode)


async def kiln(*args: str, env: dict[str, str] | None = None) -> str:
    result = await run(*args, env=env)
    if result.return_code != 0:
        raise KilnError(f"kiln {args[0]}: {result.stderr[-4000:]}")
    return str(result.stdout).strip()


def egress_flags(policy: NetworkPolicy) -> list[str]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return ["--egress=open"]
    if policy.network_mode == NetworkMode.ALLOWLIST and policy.allowed_hosts:
        return [f"--allow={host}" for host in policy.allowed_hosts]
    return ["--egress=closed"]


class KilnEnvironment(BaseEnvironment):
    """job, as in --environment-kwarg job=NAME, labels what the run uses."""

    def __init__(self, *args: Any, job: str = "", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sandbox = ""
        self._labels = [f"--label=task={self.environment_name}", *([f"--label=job={job}"] if job else [])]

    @staticmethod
    @override
    def type() -> str:
        return "kiln"

    @classmethod
    @override
    def preflight(cls) -> None:
        if not shutil.which("kiln"):
            raise SystemExit("kiln is not on PATH; install Kiln, or add its folder")

    @classmethod
    @override
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, cpu_request=True, memory_limit=True, memory_request=True)

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / "docker-compose.yaml"
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    @property
    @override
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    @override
    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image, extra_docker_compose_paths=self.extra_docker_compose_paths
        )

    def _size_flags(self) -> list[str]:
        cpus, memory, disk = self._effective_cpus, self._effective_memory_mb, self._effective_storage_mb
        flags = [f"--cpus={math.ceil(cpus)}"] if cpus else []
        if memory or self._uses_compose:
            flags.append(f"--memory={(memory or 2048) + ENGINE_MB * self._uses_compose}MiB")
        return [*flags, f"--disk={disk}MiB"] if disk else flags

    async def _build(self, force: bool) -> str:
        """Returns the build's id. The node makes one build of equal ones, so every trial asks."""
        name = "harbor-" + re.sub(r"[^a-z0-9_]+", "-", self.environment_name.lower())[:170] + "-" + self.environment_id[:12]
        command = ["template", "build", name, "--json", *PATIENT, *self._size_flags(), *self._labels, *(["--no-cache"] if force else [])]
        image, folder = self.task_env_config.docker_image, str(self.environment_dir.resolve())
        if force and (self.environment_dir / "Dockerfile").exists():
            image = None
        if not self._uses_compose:
            built = await kiln(*command, *([f"--image={image}"] if image else [folder]))
            return str(json.loads(built)["build_id"])

        main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
        if image:
            main["image"] = image
        elif (self.environment_dir / "Dockerfile").exists():
            main["build"] = {"context": "."}
        variables = {
            **os.environ,
            **self._startup_env(),
            **legacy_log_mount_env_vars(self._mounts, host_value="target"),
            "CONTEXT_DIR": folder,
            "MAIN_IMAGE_NAME": name,
            "PREBUILT_IMAGE_NAME": image or "",
            "COMPOSE_PROJECT_NAME": "task",
        }
        with tempfile.NamedTemporaryFile("w", suffix=".json") as first:
            json.dump({"services": {MAIN: main}}, first)
            first.flush()
            timeout = f"--ready-timeout={math.ceil(self.task_env_config.build_timeout_sec)}s"
            built = await kiln(*command, timeout, folder, *(f"--compose={file}" for file in [first.name, *self._compose_files]), env=variables)
        return str(json.loads(built)["build_id"])

    @override
    async def start(self, force_build: bool) -> None:
        template = await self._build(force_build)
        trial = f"--label=session={self.session_id}"
        self._sandbox = await kiln("create", template, "--timeout=24h", *PATIENT, *self._labels, trial, *egress_flags(self.network_policy))
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    @override
    async def stop(self, delete: bool) -> None:
        """A sandbox that is not to be deleted is paused."""
        if sandbox := self._sandbox:
            self._sandbox = ""
            await (kiln("rm", "--force", sandbox) if delete else kiln("pause", sandbox))

    @override
    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await kiln("update", self._sandbox, *egress_flags(network_policy))

    def _place(self, service: str | None) -> list[str]:
        return [f"--service={service or MAIN}"] if self._uses_compose else []

    @override
    async def exec(
        self, command: str, cwd: str | None = None, env: dict[str, str] | None = None, timeout_sec: int | None = None, user: str | int | None = None
    ) -> ExecResult:
        env = {**self._startup_env(), **(self._merge_env(env) or {})}
        return await self._exec(MAIN, ["bash", "-c", command], cwd or self.task_env_config.workdir, env, timeout_sec, self._resolve_user(user))

    @override
    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._exec(service, ["sh", "-c", command], cwd, env or {}, timeout_sec, user)

    async def _exec(
        self, service: str | None, argv: list[str], cwd: str | None, env: dict[str, str], timeout: int | None, user: str | int | None
    ) -> ExecResult:
        options = {"workdir": cwd, "timeout": timeout, "user": user}
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        result = await run("exec", *self._place(service), *flags, *(f"--env={name}={value}" for name, value in env.items()), self._sandbox, "--", *argv)
        if result.return_code in (TIMED_OUT, FAILED) and re.search(r"(^|\n)kiln: [^\n]*\n(The command was not stopped[^\n]*\n)?$", result.stderr):
            raise KilnError(f"Command timed out after {timeout} seconds" if result.return_code == TIMED_OUT else result.stderr[-4000:])
        return result

    async def _copy(self, source: str, destination: str, service: str | None = None) -> None:
        await kiln("cp", "--follow-link", *(self._place(service) or ["--user=0"]), source, destination)

    async def _make_folder(self, folder: str) -> None:
        await kiln("exec", *self._place(None), "--user=0", self._sandbox, "--", "mkdir", "-p", folder)

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._make_folder(str(PurePosixPath(target_path).parent))
        await self._copy(os.path.abspath(source_path), f"{self._sandbox}:{target_path}")

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._make_folder(target_dir)
        await self._copy(f"{os.path.abspath(source_dir)}/.", f"{self._sandbox}:{target_dir}")

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    @override
    async def service_download_file(self, source_path: str, target_path: Path | str, *, service: str | None = None) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await self._copy(f"{self._sandbox}:{source_path}", os.path.abspath(target_path), service)

    @override
    async def service_download_dir(self, source_dir: str, target_dir: Path | str, *, service: str | None = None) -> None:
        Path(target_dir).mkdir(parents=True, exist_ok=True)
        await self._copy(f"{self._sandbox}:{source_dir}/.", os.path.abspath(target_dir), service)

    @override
    async def stop_service(self, service: str) -> None:
        await kiln("exec", self._sandbox, "--", "docker", "compose", "stop", service)
