"""What the routes for templates and images accept."""

import json
from typing import Annotated, Literal, Self

from pydantic import Base64Bytes, Field, model_validator

from agentenv.config import MAX_DISK_MIB
from agentenv.errors import InvalidRequest, prefix_errors
from agentenv.server.http.bodies import StrictBody, Text
from agentenv.storage.snapshots.manifest import MachineSize
from agentenv.templates.builds import Recipe, Stage
from agentenv.templates.oci.logins import Login
from agentenv.templates.oci.spec import Description, Runtime
from agentenv.templates.records import Build
from agentenv.templates.steps import Step

MAX_STEPS = 500
MAX_STAGES = 100

Name = Annotated[Text, Field(min_length=1, max_length=600)]
Tags = Annotated[list[Name], Field(max_length=100)]


class BuildRequest(StrictBody):
    """A request to announce a build, with its template's name and size."""

    name: Name | None = None
    alias: Name | None = None
    tags: Tags | None = None
    # E2B no longer reads it either: the key says whose the template is.
    team_id: Annotated[Text | None, Field(alias="teamID")] = None
    cpu_count: int | None = None
    memory_mb: Annotated[int | None, Field(alias="memoryMB")] = None
    # Any template starts at any size, so these promise nothing more.
    max_cpu_count: int | None = None
    max_memory_mb: Annotated[int | None, Field(alias="maxMemoryMB")] = None
    min_free_disk_mb: Annotated[int, Field(ge=0, le=MAX_DISK_MIB)] = 0


class RegistryLogin(StrictBody):
    """Credentials for a registry."""

    type: Literal["registry", "aws", "gcp"] = "registry"
    username: Text = ""
    password: Text = ""
    aws_access_key_id: Text = ""
    aws_secret_access_key: Text = ""
    aws_region: Text = ""
    service_account_json: Text = ""

    def login(self) -> Login:
        """Return the credentials as a registry's client takes them."""
        if self.type == "aws":
            # With an empty key, AWS's helper would go on to the server's own.
            if not (self.aws_access_key_id and self.aws_secret_access_key):
                raise InvalidRequest("a login for AWS needs awsAccessKeyId and awsSecretAccessKey")
            return Login.for_aws(
                self.aws_access_key_id, self.aws_secret_access_key, self.aws_region
            )
        if self.type == "gcp":
            return Login("_json_key", self.service_account_json)
        return Login(self.username, self.password)


class StepRequest(StrictBody):
    """One step of a build."""

    type: Text
    args: list[Text] = Field(default_factory=list)
    force: bool | None = False
    files_hash: Name | None = None
    # What the build's log calls the step.
    label: Text | None = None
    # The SDKs send these too, though they concern only the client.
    force_upload: bool | None = None
    resolve_symlinks: bool | None = None
    gzip: bool | None = None


Steps = Annotated[list[StepRequest], Field(max_length=MAX_STEPS)]


def _steps(requests: list[StepRequest], earlier_stages: int | None) -> tuple[Step, ...]:
    steps = [
        Step(step.type.upper(), tuple(step.args), step.files_hash, step.label) for step in requests
    ]
    for number, step in enumerate(steps, 1):
        with prefix_errors(f"step {number}"):
            step.check(earlier_stages)
    return tuple(steps)


class StageRequest(StrictBody):
    """A stage of a Dockerfile before the last."""

    from_image: Name
    steps: Steps = Field(default_factory=list)


class Dockerfile(StrictBody):
    """An addition to E2B's API, which makes a build's steps follow Docker's rules."""

    escape: Literal["\\", "`"] = "\\"
    # The stages before the last, which is the template's own.
    stages: list[StageRequest] = Field(default_factory=list, max_length=MAX_STAGES)
    # What RUN --mount=type=secret can ask for, by ID.
    secrets: dict[Text, Annotated[Base64Bytes, Field(strict=False)]] = Field(
        default_factory=dict, repr=False
    )
    # Whether FROM asks the registry now, and leaves the caller's own templates aside.
    pull: bool = False
    description: Description = Description()


class StartRequest(StrictBody):
    """A request to start an announced build."""

    from_image: Name | None = None
    from_template: Name | None = None
    from_image_registry: RegistryLogin | None = None
    force: bool = False
    steps: Steps = Field(default_factory=list)
    dockerfile: Dockerfile | None = None
    start_cmd: Text | None = None
    ready_cmd: Text | None = None

    @model_validator(mode="after")
    def _check_base(self) -> Self:
        if bool(self.from_image) == bool(self.from_template):
            raise ValueError("give either fromImage or fromTemplate")
        return self

    def recipe(self, login: Login | None, build: Build) -> Recipe:
        """Check the steps, and return what the builder needs."""
        earlier = [
            Stage(stage.from_image, None, _steps(stage.steps, number))
            for number, stage in enumerate(self.dockerfile.stages if self.dockerfile else ())
        ]
        steps = _steps(self.steps, len(earlier) if self.dockerfile else None)
        forced = [self.force, *(step.force for step in self.steps)]
        return Recipe(
            stages=(*earlier, Stage(self.from_image, self.from_template, steps)),
            escape=self.dockerfile.escape if self.dockerfile else None,
            login=login,
            forced_from=forced.index(True) if True in forced else None,
            start_command=self.start_cmd,
            ready_command=self.ready_cmd,
            size=MachineSize(vcpus=build.wanted.vcpus, memory_mib=build.wanted.memory_mib),
            free_disk_mib=build.wanted.free_disk_mib,
            secrets=tuple(self.dockerfile.secrets.items()) if self.dockerfile else (),
            must_pull=bool(self.dockerfile and self.dockerfile.pull),
            description=json.dumps(self.dockerfile.description.fields() if self.dockerfile else {}),
        )


class AssignTags(StrictBody):
    """A request to point tags at a build."""

    target: Name
    tags: Tags


class TemplateUpdate(StrictBody):
    """A request to publish a template to other keys, or to stop that."""

    public: bool | None = None


class RemoveTags(StrictBody):
    """A request to delete some of a template's tags."""

    name: Name
    tags: Tags


class PullRequest(StrictBody):
    """A request to ask an image's registry now, and to pull the image if it is new."""

    image: Name
    registry: RegistryLogin | None = None


class TagRequest(StrictBody):
    """A request to make an image of another, or of a snapshot's disk with a configuration."""

    source: Name
    name: Name
    config: Runtime | None = None


class ExportRequest(StrictBody):
    """A request to export a snapshot's disk as an OCI image."""

    snapshot_id: Annotated[Name, Field(alias="snapshotID")]
    # An image's name in a registry. Without it, the answer is an archive.
    target: Name | None = None
    registry: RegistryLogin | None = None
