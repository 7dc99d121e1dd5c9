"""A model that is ready to take requests. The pipeline, batch files and the server are each a way to feed one."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import stillshape
from stillshape import kernel_library
from stillshape.errors import StillshapeError, blaming
from stillshape.files import read_json
from stillshape.folder import ModelFolder
from stillshape.graph_tools.source import ModelPath
from stillshape.identity import file_digest, folder_identity
from stillshape.pipelines.chat.formats import Marks
from stillshape.pipelines.chat.parser import ReplyParser, ReplyPlan
from stillshape.pipelines.chat.request import ChatRequest, Messages, read_chat
from stillshape.pipelines.chat.transcript import Transcript
from stillshape.pipelines.drafts.drafter import Drafter
from stillshape.pipelines.engines import DEFAULT_ENGINE, open_engine
from stillshape.pipelines.engines.protocol import Engine, EngineSettings
from stillshape.pipelines.first_use import on_first_use
from stillshape.pipelines.opening import draft
from stillshape.pipelines.opening.held_folder import HeldFolder
from stillshape.pipelines.opening.loading import check_requests, choose_settings, find_folder, longest_allowed
from stillshape.pipelines.options import CHAT_KEYWORDS, GenerationOptions, combine_options, read_options
from stillshape.pipelines.sampling.sampler import Constraint, TokenRules
from stillshape.pipelines.scheduling.disk_tier import DiskTier
from stillshape.pipelines.scheduling.loop import GenerationLoop
from stillshape.pipelines.scheduling.prefix_cache import Owner
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.scheduling.stepper import SHARED_SPIN_MICROSECONDS, Stepper
from stillshape.pipelines.text.control_tokens import ControlTokens, Guard
from stillshape.pipelines.text.infilling import Infiller
from stillshape.pipelines.text.long_text import added_around
from stillshape.pipelines.text.output import Output
from stillshape.pipelines.text.prompts import Filled, Infill, Prompt, PromptReader, is_chat
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer
from stillshape.prompt_store import PromptStore

if TYPE_CHECKING:
    from stillshape.pipelines.chat.grammar import Constraints
    from stillshape.pipelines.chat.rendering import Renderer

MOST_NEW_TOKENS = 8192  # of a call with no token limit, unless the user has chosen the sequence's length


class Client(NamedTuple):
    """Who has sent a server's request."""

    key: str | None  # stands for the API key
    user: tuple[str, ...]  # all that the request itself says of that


class ChatTokenizer(Tokenizer):
    """Adds `encode_chat` to the public `encode` and `decode`."""

    def encode_chat(self, messages: Messages) -> list[int]:
        """The conversation, and the opening of the assistant's reply."""
        return list(itertools.chain.from_iterable(self.renderer.render(read_chat(messages, {})).pieces))

    def encode_filled(self, filled: Filled) -> Pieces:
        (guard, control_tokens), (before, after) = self._guarding, added_around(self.require_backend())
        text = "".join(guard(part) if index % 2 else part for index, part in enumerate(filled.parts))
        return itertools.chain([before], control_tokens.encode(text)[0], [after])

    @on_first_use
    def _guarding(self) -> tuple[Guard, ControlTokens]:
        try:
            return self.renderer.guard, self.renderer.control_tokens
        except StillshapeError:  # it has no chat template that works
            special = [token.content for token in self.added_tokens.values() if token.special]
            return Guard(special), ControlTokens(self, special)

    @on_first_use
    def renderer(self) -> "Renderer":
        from stillshape.pipelines.chat.rendering import Renderer  # Jinja is imported only when the first chat comes

        return Renderer(self, self._manifest.source)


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
        shared_stepper: Stepper | None = None,
        prompt_store: PromptStore | None = None,
    ) -> None:
        """`shared_stepper` also runs other models."""
        self.defaults = read_options(options or {})
        check_requests(sequence_length, num_threads, slots, engine_options)
        self.draft_folder = None if draft_model is None else draft.find_draft(draft_model)  # the quicker to refuse
        self.folder = find_folder(model_path, engine_type, precision, sequence_length, adapter=adapter)
        self.draft_folder = self.draft_folder or draft.find_assistant_beside(model_path, self.folder)
        self.manifest = self.folder.manifest
        self.chosen_length = sequence_length or self.manifest.sequence_length
        self.settings = choose_settings(self.folder, sequence_length, num_threads, slots, engine_options)
        self.held = [HeldFolder(folder) for folder in (self.folder, self.draft_folder) if folder]
        self.weights_bytes = sum(held.bytes for held in self.held)
        self.tokenizer = ChatTokenizer(self.folder)
        self.generation_config = read_json(self.folder.path / "generation_config.json", optional=True)
        self.token_rules = _token_rules(self.folder, self.tokenizer, self.generation_config)
        main = self.held[0]
        assistant = self.held[1] if self.draft_folder and draft.assists(self.draft_folder) else None
        drafter: Callable[[Engine], Drafter] = draft.open_lookup
        if assistant or draft.has_predictor(self.folder):
            drafter = functools.partial(draft.open_own_drafter, self.folder, self.draft_folder)
        if shared_stepper:
            self.settings = dataclasses.replace(self.settings, spin_microseconds=SHARED_SPIN_MICROSECONDS)
        if self.draft_folder:
            draft.check_draft(self.draft_folder, self.folder, self.tokenizer)
        if self.draft_folder and not assistant:
            self.settings = dataclasses.replace(self.settings, spin_microseconds=draft.MAIN_SPIN_MICROSECONDS)
            drafter = functools.partial(draft.open_drafter, self.held[1], main, self.settings.threads)
        main.require_in_place()
        engine = functools.partial(_open_held, engine_type, main, assistant, self.settings)
        unchanged = functools.partial(_require_unchanged, self.held)
        disk = DiskTier(prompt_store, f"{self.identity()} {_release()}") if prompt_store else None
        self.loop = GenerationLoop(engine, drafter, check_weights=unchanged, stepper=shared_stepper, disk=disk)
        self.capacity = self.loop.capacity
        at_most = dataclasses.replace(self.manifest, max_positions=longest_allowed(self.folder))
        self.prompts = PromptReader(self.tokenizer, at_most, self.capacity.sequence_length)

    def identity(self) -> str:
        """Ask soon after loading: it is read from the folder, which must still be the one in use."""
        identity = folder_identity(self.folder)
        self.held[0].require_in_place()
        return identity + "-long" * (self.settings.sequence_length > self.manifest.max_positions)  # LongRoPE's factors

    def close(self) -> None:
        self.loop.close()
        for held in self.held:
            held.close()

    @property
    def can_infill(self) -> bool:
        try:
            return bool(self._infiller)
        except StillshapeError:
            return False

    def options_for(self, keywords: Mapping[str, Any]) -> GenerationOptions:
        """One call's options, in any spelling, over the defaults and checked against this model."""
        defaults, given = self.defaults, read_options(keywords)
        usual = [name for name in ("speculate", "reuse_prefix") if (defaults | given).get(name) is None]
        options = combine_options(self.generation_config, defaults, given | dict.fromkeys(usual, self.capacity.exact))
        if (largest := max(options.logit_bias or (), default=0)) >= self.manifest.vocabulary:
            raise StillshapeError(
                f"logit_bias has token id {largest}, outside the model's vocabulary of {self.manifest.vocabulary}.",
                "logit_bias",
            )
        return options

    def prepare(
        self,
        prompts: Sequence[Any],
        keywords: Mapping[str, Any],
        *,
        as_chat: bool = False,
        copies: int = 1,
        backlog: int | None = None,
        client: Client | None = None,
    ) -> list[GenerationRequest]:
        """The requests of one call, not yet submitted: each prompt `copies` times. Every call comes through here.

        `client` tells a server's users apart. With one, requests are compact, and wary of who may reuse their prefixes.
        """
        are_chats = as_chat or all(map(is_chat, prompts))  # beside a plain prompt, the options refuse a chat's keywords
        options = self.options_for(
            {name: keywords[name] for name in keywords if not (are_chats and name in CHAT_KEYWORDS)}
        )
        # The first copy has the caller's own seed. No caller's seed equals the others'.
        seeds = [None if options.seed is None else options.seed + (index << 64) for index in range(copies)]
        requests = []
        for index, given in enumerate(prompts):
            try:
                chat = read_chat(given, keywords) if as_chat or is_chat(given) else None
                prompt, plan = self.read(chat or given, options, finds_message_ends=client is not None)
                for seed in seeds:
                    requests.append(
                        self._request(prompt, dataclasses.replace(options, seed=seed), chat, plan, backlog, client)
                    )
            except StillshapeError as error:
                error.args = (f"Prompt {index}: {error}",) if len(prompts) > 1 else error.args
                raise
        return requests

    def read(
        self, given: Any, options: GenerationOptions, *, finds_message_ends: bool = False
    ) -> tuple[Prompt, ReplyPlan | None]:
        """Text, token ids, a text with a gap or a chat. Only a chat's reply has a plan."""
        if isinstance(given, ChatRequest):
            with blaming("messages"):
                return self._read_chat(given, options, finds_message_ends)
        with blaming("prompt"):
            if isinstance(given, Filled):
                token_ids = self.prompts.gather(self.tokenizer.encode_filled(given), options.room_needed)
                return Prompt("".join(given.parts), token_ids, "text"), None
            if not isinstance(given, Infill):
                return self.prompts.read(given, options.room_needed), None
            token_ids = self.prompts.gather(self._infiller.around_gap(given), options.room_needed)
            return Prompt(given.prefix, token_ids, "text", self._infiller.end_token_ids), None

    def _read_chat(
        self, chat: ChatRequest, options: GenerationOptions, finds_message_ends: bool
    ) -> tuple[Prompt, ReplyPlan]:
        bound = options.answer_option
        if chat.offer and options.num_tokens_to_generate:
            raise StillshapeError("A tool call decides where the text ends, so its length cannot be exact as well.")
        if chat.continues and (bound or (chat.offer and chat.offer.required)):
            raise StillshapeError(f"{bound or 'tool_choice'} binds a whole reply, so it cannot be a continued one.")
        rendered = self.tokenizer.renderer.render(chat, finds_message_ends=finds_message_ends)
        token_ids, ends = self.prompts.gather(rendered.pieces, options.room_needed), rendered.message_ends
        # Text that must be exactly so keeps a leading space, as does text that goes on from other text.
        is_fresh = not (chat.continues or bound in ("choices", "regex"))
        system_tokens = ends[0] if ends and rendered.opens_with_system else 0
        prompt = Prompt(rendered.text, token_ids, "chat" if is_fresh else "text", (), ends, system_tokens)
        plan = dataclasses.replace(rendered.plan, is_bound=bool(bound or (chat.offer and chat.offer.required)))
        literals = (*(options.choices or ()), options.regex or "")
        if (
            plan.reasoning
            and plan.start == "opening"
            and any(each.startswith(plan.reasoning.opening) for each in literals)
        ):
            plan = dataclasses.replace(plan, reasoning=None)  # that marker would be its answer
        return prompt, plan

    def _request(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        chat: ChatRequest | None,
        plan: ReplyPlan | None,
        backlog: int | None,
        client: Client | None,
    ) -> GenerationRequest:
        """Grammars are compiled here, so that the thread that runs the steps never waits for one."""
        grammar: Constraint | None
        with blaming(options.answer_option or "tools"):
            if chat and plan:
                grammar, parser = self._reply_readers(chat, plan, options)
                output: Output = Transcript(self.tokenizer, prompt.continued_ids, options.stop, parser)
            else:
                grammar = self._constraints.whole_text(options) if options.answer_option else None
                output = Output(self.tokenizer, prompt.continued_ids, options.stop)
        rules, length = self.token_rules, len(prompt.token_ids)
        if not grammar:  # which decides for itself where the text ends
            rules = rules._replace(ends=[*rules.ends, *prompt.end_token_ids])
        most_tokens = self.capacity.sequence_length
        if not (self.chosen_length or options.num_tokens_to_generate or options.max_new_tokens):
            most_tokens = min(most_tokens, length + MOST_NEW_TOKENS)
        is_wary = client is not None and options.cache_salt is None
        boundaries, (key, user) = [*prompt.message_ends, length] if is_wary else None, client or (None, None)
        owner = Owner(options.cache_salt, user, prompt.system_tokens, boundaries, key=key)
        return GenerationRequest(
            prompt,
            options,
            output,
            rules,
            most_tokens,
            grammar=grammar,
            owner=owner,
            backlog=backlog,
            compact=client is not None,
        )

    def _reply_readers(
        self, chat: ChatRequest, plan: ReplyPlan, options: GenerationOptions
    ) -> tuple[Constraint | None, ReplyParser]:
        if not (chat.offer or options.answer_option or (plan.reasoning and chat.reasoning_budget is not None)):
            return None, ReplyParser(plan)
        guide = self._constraints.guide(plan, chat, options)
        return guide, guide.parser

    @on_first_use
    def _infiller(self) -> Infiller:
        with blaming("suffix"):
            return Infiller(self.tokenizer, self.manifest.source)

    @on_first_use
    def _constraints(self) -> "Constraints":
        from stillshape.pipelines.chat.grammar import Constraints

        try:
            marks = self.tokenizer.renderer.formats.marks
        except StillshapeError:  # it has no chat template that works, and plain prompts need none
            marks = Marks({}, ())
        return Constraints(self.tokenizer, marks, self.manifest.vocabulary, list(self.token_rules.ends))


def _release() -> str:
    """Two builds of one version may have other kernels."""
    return f"{stillshape.__version__} {file_digest(Path(kernel_library.library_path()))}"


def _token_rules(folder: ModelFolder, tokenizer: Tokenizer, config: Mapping[str, Any]) -> TokenRules:
    """The tokenizer's end token always counts: some chat models name the end of a turn nowhere else."""

    def listed(name: str) -> list[int]:
        token_ids = config.get(name) or []
        if not (isinstance(token_ids, list) and all(type(each) is int for each in token_ids)):
            raise StillshapeError(f"{name} in the generation_config.json of {folder.manifest.source} is not token ids.")
        return [each for each in token_ids if 0 <= each < folder.manifest.vocabulary]

    ends = dict.fromkeys([*folder.manifest.end_token_ids, *tokenizer.named_token("eos_token")])
    return TokenRules(list(ends), listed("suppress_tokens"), listed("begin_suppress_tokens"))


def _open_held(engine_type: str, held: HeldFolder, assistant: HeldFolder | None, settings: EngineSettings) -> Engine:
    with held.opened() as folder, assistant.opened() if assistant else contextlib.nullcontext() as beside:
        return open_engine(engine_type, folder, dataclasses.replace(settings, assistant=beside))


def _require_unchanged(folders: list[HeldFolder]) -> None:
    for held in folders:
        held.require_unchanged()
