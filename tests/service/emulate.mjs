// Starts the `emulate` package's GitHub with the options in the first argument, and ends when stdin does.
import { createEmulator } from "emulate";

await createEmulator({ service: "github", hostname: "127.0.0.1", ...JSON.parse(process.argv[2]) });
console.log("ready");
process.stdin.on("end", () => process.exit()).resume();
