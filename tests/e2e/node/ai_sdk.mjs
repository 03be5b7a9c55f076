// Vercel's AI SDK, for test_clients.py. The SDK checks each event against its own schema, and reports a misfit to `onError`.
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [capital, extract, question] = process.argv.slice(2);
const model = openai("local");

function onError({ error }) {
  console.error(error);
  process.exit(1);
}

const pieces = await Array.fromAsync(streamText({ model, prompt: capital, onError }).textStream);

const schema = z.object({ name: z.string(), age: z.number().int() });
const { output: person } = await generateText({ model, prompt: extract, output: Output.object({ schema }) });

const cities = [];
const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => {
    cities.push(city);
    return `It is sunny in ${city}, and 23 degrees.`;
  },
});
const loop = streamText({
  model,
  prompt: question,
  tools: { weather },
  stopWhen: stepCountIs(2),
  prepareStep: ({ stepNumber }) => (stepNumber === 0 ? { toolChoice: "required" } : {}),
  onError,
});
const report = await loop.text;

// The SDK sends an earlier reply back as a reference to the stored item.
const earlier = (await loop.response).messages;
const messages = [{ role: "user", content: question }, ...earlier, { role: "user", content: capital }];
await generateText({ model, messages, maxOutputTokens: 16 });

console.log(JSON.stringify({ pieces, person, cities, report }));
