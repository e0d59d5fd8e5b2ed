"""The variables of a config that is judged away from the pod that will load it."""

from collections.abc import Iterator, Mapping

from sidecar.config.errors import UnknownValue


class PodEnvironment(Mapping[str, str]):
    """A value of None is set from something that the manifest does not show, such as a Secret."""

    def __init__(self, values: Mapping[str, str | None], whole: bool) -> None:
        """Unless it is `whole`, the pod may have other variables too."""
        self.values_by_name = values
        self.whole = whole

    def __getitem__(self, name: str) -> str:
        value = self.values_by_name[name]
        if value is None:
            raise UnknownValue(name)
        return value

    def __contains__(self, name: object) -> bool:
        """Asked of a variable that has no default."""
        if name not in self.values_by_name and not self.whole:
            raise UnknownValue(name)
        return name in self.values_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self.values_by_name)

    def __len__(self) -> int:
        return len(self.values_by_name)
