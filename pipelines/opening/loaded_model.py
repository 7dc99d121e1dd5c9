"""A model that is ready to take requests. The pipeline, batch files and the server are each a way to feed one."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stillshape.errors import StillshapeError
from stillshape.graph_tools.source import ModelPath
from stillshape.identity import folder_identity
from stillshape.pipelines.engines import DEFAULT_ENGINE, open_engine
from stillshape.pipelines.engines.protocol import Engine, EngineSettings
from stillshape.pipelines.opening.chats import Chat, ChatReader
from stillshape.pipelines.opening.draft import MAIN_SPIN_MICROSECONDS, check_draft, find_draft, open_proposer
from stillshape.pipelines.opening.held_folder import HeldFolder
from stillshape.pipelines.opening.loading import check_requests, choose_settings, find_folder
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling.choosing import Constraint
from stillshape.pipelines.scheduling.loop import GenerationLoop
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.infilling import Infiller
from stillshape.pipelines.text.prompts import Prompt, PromptReader
from stillshape.pipelines.text.reply.marks import Marks
from stillshape.pipelines.text.reply.parser import ReplyParser
from stillshape.pipelines.text.reply.transcript import Transcript
from stillshape.pipelines.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stillshape.pipelines.opening.constraints import Constraints


class LoadedModel:
    def __init__(
        self,
        model_path: ModelPath,
        engine_type: str = DEFAULT_ENGINE,
        sequence_length: int | None = None,
        precision: str | None = None,
        num_threads: int | None = None,
        slots: int | None = None,
        engine_options: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        draft_model: ModelPath | None = None,
        adapter: ModelPath | None = None,
    ) -> None:
        self.defaults = GenerationOptions().updated(options or {})
        check_requests(sequence_length, num_threads, slots, engine_options)
        self.draft_folder = None if draft_model is None else find_draft(draft_model)  # first, as the quicker to refuse
        self.folder = find_folder(model_path, engine_type, precision, sequence_length, adapter=adapter)
        self.manifest = self.folder.manifest
        self.settings = choose_settings(self.folder, sequence_length, num_threads, slots, engine_options)
        self.held = [HeldFolder(folder) for folder in (self.folder, self.draft_folder) if folder]
        self.tokenizer = Tokenizer(self.folder)
        self.end_token_ids = self.manifest.end_token_ids or self.tokenizer.named_token("eos_token")
        main, proposer = self.held[0], None
        if self.draft_folder:
            check_draft(self.draft_folder, self.folder, self.tokenizer)
            self.settings = dataclasses.replace(self.settings, spin_microseconds=MAIN_SPIN_MICROSECONDS)
            proposer = functools.partial(open_proposer, self.held[1], main, self.settings.threads)
        main.require_in_place()
        engine = functools.partial(_open_held, engine_type, main, self.settings)
        self.loop = GenerationLoop(engine, proposer, check_weights=functools.partial(_require_unchanged, self.held))
        self.capacity = self.loop.capacity
        self.prompts = PromptReader(self.tokenizer, self.manifest, self.capacity.sequence_length)
        self.chats = ChatReader(self.tokenizer, self.prompts, self.manifest.source)

    def identity(self) -> str:
        """Ask soon after loading: it is read from the folder, which must still be the one in use."""
        identity = folder_identity(self.folder)
        self.held[0].require_in_place()
        return identity

    def close(self) -> None:
        self.loop.close()
        for held in self.held:
            held.close()

    def options_for(self, given: Mapping[str, Any]) -> GenerationOptions:
        """The defaults under one call's options, checked against this model."""
        options = self.defaults.for_call(given)
        if (largest := max(options.logit_bias or (), default=0)) >= self.manifest.vocabulary:
            raise StillshapeError(
                f"logit_bias has token id {largest}, outside the model's vocabulary of {self.manifest.vocabulary}."
            )
        unset = [name for name in ("speculate", "reuse_prefix") if getattr(options, name) is None]
        defaults: dict[str, Any] = dict.fromkeys(unset, self.capacity.exact)
        return dataclasses.replace(options, **defaults)

    def request(
        self, given: Prompt | Chat, options: GenerationOptions, backlog: int | None = None, *, compact: bool = False
    ) -> GenerationRequest:
        """Not yet submitted. Grammars are compiled here, so that the thread that runs the steps never waits for one."""
        constraint: Constraint | None
        if isinstance(given, Chat):
            prompt, (constraint, parser) = given.prompt, self._reply_readers(given, options)
            transcript = Transcript(parser, given.plan.marks, split=given.split)
        else:
            prompt, transcript = given, None
            constraint = self._constraints.whole_text(options) if options.answer_option else None
        # A grammar decides for itself where the text ends.
        ends = self.end_token_ids if constraint else [*self.end_token_ids, *prompt.end_token_ids]
        length = self.capacity.sequence_length
        return GenerationRequest(
            prompt, options, self.tokenizer, ends, length, backlog, constraint, compact, transcript
        )

    def _reply_readers(self, chat: Chat, options: GenerationOptions) -> tuple[Constraint | None, ReplyParser]:
        settings = chat.settings
        if chat.split and (settings.offer or options.answer_option or settings.reasoning_budget is not None):
            guide = self._constraints.guide(chat, options)
            return guide, guide.parser
        return self._constraints.whole_text(options) if options.answer_option else None, ReplyParser(chat.plan)

    @functools.cached_property
    def infiller(self) -> Infiller:
        return Infiller(self.tokenizer, self.manifest.source)

    @functools.cached_property
    def _constraints(self) -> "Constraints":
        from stillshape.pipelines.opening.constraints import Constraints

        try:
            marks = self.chats.formats.marks
        except StillshapeError:  # it has no chat template that works, and plain prompts need none
            marks = Marks({}, ())
        return Constraints(self.tokenizer, marks, self.manifest.vocabulary, self.end_token_ids)


def _open_held(engine_type: str, held: HeldFolder, settings: EngineSettings) -> Engine:
    with held.opened() as folder:
        return open_engine(engine_type, folder, settings)


def _require_unchanged(folders: list[HeldFolder]) -> None:
    for held in folders:
        held.require_unchanged()
