// A streamed tool conversation with OpenAI's Node SDK, in both of its formats.
import { createRequire } from "node:module";

const [url, apiKey, folder] = process.argv.slice(2);
const { OpenAI } = createRequire(`${folder}/`)("openai");
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey });
const question = { role: "user", content: "When is high tide?" };
const tool = { name: "tide", parameters: { type: "object", properties: { port: { type: "string" } } } };
const tide = ({ port }) => `06:10 at ${port}`;

const tools = [{ type: "function", function: { ...tool, function: tide, parse: JSON.parse } }];
const runner = client.chat.completions.runTools({ model: "default", stream: true, messages: [question], tools });
console.log(JSON.stringify(await runner.finalContent()));

const ask = (input) =>
  client.responses.stream({ model: "default", input, tools: [{ type: "function", ...tool }] }).finalResponse();
const { output } = await ask([question]);
const call = output.find((item) => item.type === "function_call");
const result = { type: "function_call_output", call_id: call.call_id, output: tide(JSON.parse(call.arguments)) };
const answer = await ask([question, ...output, result]);
console.log(JSON.stringify(answer.output.at(-1).content[0].text));
