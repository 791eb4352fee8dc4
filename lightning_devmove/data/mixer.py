"""One training stream from several loaders."""


class TaskMixer:
    def repeated_rows(self, batch_index: int) -> int:
        raise NotImplementedError
