//! A greedy choice is the likeliest whole label.

use serde_json::{Value, json};

use crate::common::server::Server;
use crate::common::{SMOLLM2, binary, run, run_with_stdin, tiny};

fn likeliest(answer: &Value) -> &String {
    let shares = answer["probabilities"].as_object().unwrap();
    shares.iter().max_by(|a, b| a.1.as_f64().unwrap().total_cmp(&b.1.as_f64().unwrap())).unwrap().0
}

#[test]
fn a_label_whose_first_token_is_less_likely_can_win() {
    let ticket = "Ticket: The app crashes every time I open the camera screen. Is the customer very \
                  unhappy, unhappy, neutral, happy or very happy?";
    let flags =
        ["--model", SMOLLM2, "--chat", "--choice", "unhappy", "--choice", "happy", "-p", ticket];
    let answer: Value = run(binary(&flags).arg("--logprobs")).ok().parse().unwrap();
    assert_eq!(
        (&answer["completion"], likeliest(&answer).as_str()),
        (&json!("unhappy"), "unhappy")
    );
    assert_eq!(run(&mut binary(&flags)).ok(), "unhappy\n");
}

#[test]
fn every_route_writes_the_label_with_the_highest_probability() {
    let labels = ["1", "10", "11", "100", "it", "is", "is it", "in", "it is", "a", "b"];
    let prompts = Vec::from_iter(
        (0..40).map(|number| format!("ticket {number} {}", "is ".repeat(number % 5))),
    );
    for variant in ["llama", "qwen3"] {
        let mut job = binary(&[
            "--model",
            &tiny(variant),
            "--input",
            "-",
            "--input-format",
            "text",
            "--logprobs",
        ]);
        job.args(labels.iter().flat_map(|&label| ["--choice", label]));
        let rows = run_with_stdin(&mut job, prompts.join("\n").as_bytes()).ok();
        let rows = Vec::from_iter(rows.lines().map(|line| line.parse::<Value>().unwrap()));
        let server = Server::spawn(&mut binary(&["--model", &tiny(variant)])).ready();
        let form = json!({"choice": labels});
        for row in &rows {
            assert_eq!(row["completion"], *likeliest(row), "{row}");
            let prompt = row["text"].as_str().unwrap().strip_suffix(likeliest(row)).unwrap();
            let mut body = json!({"prompt": prompt, "structured_outputs": form, "temperature": 0, "max_tokens": row["tokens_generated"]});
            let plain = server.generate(&body).ok();
            assert_eq!(
                (&plain["token_ids"], &plain["finish_reason"]),
                (&row["token_ids"], &json!("stop"))
            );
            body["logprobs"] = 1.into();
            let scored = server.post("/v1/completions", &body).ok();
            assert_eq!(scored["choices"][0]["logprobs"]["token_logprobs"], row["logprobs"]);
        }
        let winners = std::collections::HashSet::<_>::from_iter(rows.iter().map(likeliest));
        assert!(rows.len() == 40 && winners.len() > 1, "{winners:?}");
    }
}

#[test]
fn a_label_that_begins_another_loses_when_the_model_goes_on() {
    let server = Server::spawn(&mut binary(&["--model", SMOLLM2])).ready();
    let labels = Vec::from_iter((1..=2000).map(|number| number.to_string()));
    for (prompt, expected) in
        [("5, 6, 7, 8, 9, ", "10"), ("6, 5, 4, 3, 2, ", "1"), ("1994, 1995, 1996, ", "1997")]
    {
        let answer =
            server.generate(&json!({"prompt": prompt, "structured_outputs": {"choice": labels}}));
        assert_eq!(answer.ok()["completion"], expected);
    }
}
