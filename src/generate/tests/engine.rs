//! A whole Engine with its thread: admission and failure.

use super::*;

fn submit(engine: &Engine, request: Request) -> Result<Generation> {
    engine.prepare(request, 1)?.start()
}

/// An Engine whose first pass waits for the returned sender, and panics if that is dropped.
fn held_engine(options: EngineOptions) -> (Engine, mpsc::Sender<()>) {
    let (release, held) = mpsc::channel();
    let held = Mutex::new(Some(held));
    let gate = move |_| {
        held.lock().unwrap().take().into_iter().for_each(|held| held.recv().unwrap());
        Ok(())
    };
    (Engine::start(testing::with_gate(testing::tiny(fastest()), gate), options).unwrap(), release)
}

#[test]
fn beyond_the_batch_and_the_queue_a_request_is_refused_at_once() {
    let (engine, release) =
        held_engine(EngineOptions { max_batch: 2, max_queue: 1, ..Default::default() });
    let accepted = [(); 3].map(|()| submit(&engine, Request::new("a")).unwrap());
    assert!(matches!(submit(&engine, Request::new("a")), Err(InferenceError::Overloaded(_))));
    release.send(()).unwrap();
    accepted.into_iter().for_each(|generation| _ = block_on(generation.response()).unwrap());
    // A place is free by the time that its answer arrives.
    for _ in 0..100 {
        let round = [(); 3].map(|()| submit(&engine, Request::new("a").max_tokens(1)).unwrap());
        round.into_iter().for_each(|generation| _ = block_on(generation.response()).unwrap());
    }
}

#[test]
fn if_the_engine_thread_dies_every_caller_hears_of_it() {
    let (engine, release) = held_engine(EngineOptions { max_batch: 1, ..Default::default() });
    let accepted = [(); 3].map(|()| submit(&engine, Request::new("a")).unwrap());
    assert!(engine.failure().now_or_never().is_none());
    drop(release);
    assert_eq!(block_on(engine.failure()), stopped());
    accepted
        .into_iter()
        .for_each(|generation| assert_eq!(block_on(generation.response()), Err(stopped())));
    assert_eq!(engine.generate(Request::new("a")), Err(stopped()));
}

#[test]
fn a_reply_comes_in_parts_and_names_its_stop_string() {
    let engine = Engine::start(testing::tiny(fastest()), EngineOptions::default()).unwrap();
    let form = StructuredOutput::Regex("the cat sat".into());
    let request = Request::new("a").structured(form).stop(["dog", " sa"]);
    let (mut content, mut reply) = (String::new(), Reply::default());
    for next in submit(&engine, request).unwrap() {
        match next.unwrap().1 {
            Event::Part(crate::ReplyPart::Content(text)) => content += &text,
            Event::Done(response) => reply = response.reply,
            _ => {}
        }
    }
    assert_eq!((&*content, &*reply.content), ("the cat", "the cat"));
    assert_eq!(reply.stop_string.as_deref(), Some(" sa"));
}
