//! `--chat` without a Prompt: a conversation at the terminal, or a message for each line of a pipe.

use std::collections::VecDeque;
use std::io::{ErrorKind, IsTerminal, stdin};

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use vllm_inferencer::{Chat, InferenceError, Prepared, Request, Result};

use super::args::Args;
use super::input::TextFile;
use super::interrupt::Interrupts;
use super::printer::Printer;
use super::terminal::{count, say};

const HELP: &str = "\
Enter      sends the message. Pasted lines are one message, and Ctrl-V Ctrl-J starts a new line
Up, Down   bring back earlier messages, and Ctrl-R searches them
Ctrl-C     stops a reply, or clears the line
/new       forgets the conversation
/help      shows this
/exit      ends, as Ctrl-D does";

/// Old turns are dropped until the reply has room for this many Tokens, or a quarter of the context if that is less.
const ROOM_TO_REPLY: usize = 512;

struct Conversation<'a> {
    printer: Printer<'a>,
    request: Request,
    /// What comes before the first turn.
    start: Chat,
    /// Each message, with its reply.
    turns: VecDeque<(String, String)>,
}

pub fn run(args: &Args) -> Result<()> {
    let greeting = args.setting.chat().message("user", "Hello");
    let request = args.request(greeting.clone())?;
    let printer = Printer::start(args, &request)?;
    // A Model that cannot chat should say so before anything is typed.
    if let Err(error @ InferenceError::InvalidInput { code: "no_chat_template", .. }) =
        printer.engine.tokenizer().render(&greeting)
    {
        return Err(error);
    }
    let conversation =
        Conversation { printer, request, start: args.setting.chat(), turns: VecDeque::new() };
    if stdin().is_terminal() { conversation.at_terminal() } else { conversation.through_pipe() }
}

impl Conversation<'_> {
    fn through_pipe(mut self) -> Result<()> {
        let mut lines = TextFile::open("-".as_ref())?;
        while let Some(line) = lines.next_line()? {
            let message = line.text?;
            match message.trim() {
                "" => {}
                "/new" => self.turns.clear(),
                _ => {
                    let reply = self.printer.answer(self.prepare(&message, 0)?, "", None)?;
                    self.turns.push_back((message, reply.text));
                }
            }
        }
        Ok(())
    }

    fn at_terminal(mut self) -> Result<()> {
        let failed =
            |error| InferenceError::IoError(format!("cannot read from the terminal: {error}"));
        // The editor draws on the terminal itself, so that stdout has only the replies.
        let config =
            Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
        let (mut interrupts, mut editor) =
            (Interrupts::catch()?, DefaultEditor::with_config(config).map_err(failed)?);
        say(format_args!(
            "Chatting with {}. /help lists the keys, and Ctrl-D ends.",
            self.printer.description
        ));
        loop {
            let message = match editor.readline("> ") {
                Ok(message) => message,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Interrupted) => {
                    say("Ctrl-D or /exit ends.");
                    continue;
                }
                Err(ReadlineError::Io(error)) if error.kind() == ErrorKind::InvalidData => {
                    say("That line was not UTF-8, and was not sent: set the terminal to UTF-8.");
                    continue;
                }
                Err(error) => return Err(failed(error)),
            };
            match message.trim() {
                "" => {}
                "/exit" | "/quit" | "/bye" => return Ok(()),
                "/help" | "/?" => say(HELP),
                "/new" => {
                    self.turns.clear();
                    say("The conversation starts again.");
                }
                _ => match self.take_turn(message, &mut interrupts) {
                    Err(error @ InferenceError::InvalidInput { .. }) => {
                        say(format_args!(
                            "error: {error}. That turn is not kept; Up brings its message back."
                        ));
                    }
                    outcome => outcome?,
                },
            }
        }
    }

    /// The conversation with one more `message`, and without its `dropped` oldest turns.
    fn prepare(&self, message: &str, dropped: usize) -> Result<Prepared> {
        let add = |chat: Chat, (asked, reply): &(String, String)| {
            chat.message("user", asked).message("assistant", reply)
        };
        let chat =
            self.turns.iter().skip(dropped).fold(self.start.clone(), add).message("user", message);
        self.printer.engine.prepare(self.request.clone().prompt(chat), 1)
    }

    fn take_turn(&mut self, message: String, interrupts: &mut Interrupts) -> Result<()> {
        let context = self.printer.engine.max_sequence_length();
        let longest = context - ROOM_TO_REPLY.min(context / 4);
        let is_too_long = |outcome: &Result<Prepared>| match outcome {
            Ok(prepared) => prepared.prompt_ids().any(|ids| ids.len() > longest),
            Err(error) => matches!(
                error,
                InferenceError::InvalidInput { code: "context_length_exceeded", .. }
            ),
        };
        let dropped = (0..self.turns.len())
            .take_while(|&dropped| is_too_long(&self.prepare(&message, dropped)))
            .count();
        // A message that cannot fit even alone costs no turns.
        let prepared = self.prepare(&message, dropped)?;
        if dropped > 0 {
            self.turns.drain(..dropped);
            say(format_args!(
                "The context of {context} Tokens is full: dropped the oldest {}.",
                count(dropped, "turn")
            ));
        }
        // Discard any extra Ctrl-C that was meant for the previous reply.
        interrupts.unless_interrupted(async {});
        let reply = self.printer.answer(prepared, "", Some(interrupts))?;
        match reply.response {
            None => say("Stopped. The conversation goes on from here."),
            Some(response) if response.prompt_tokens + response.tokens_generated >= context => {
                say(
                    "The context is full, so the reply was cut. The next message drops the oldest turns.",
                );
            }
            Some(_) => {}
        }
        self.turns.push_back((message, reply.text));
        Ok(())
    }
}
