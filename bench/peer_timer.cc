// Times kvcache-simulator's replay alone: its own program also loads the trace and builds a trie.
// The installed package's source is included at build time, and none of it is kept here.
//
// Takes that program's options, and for each line of input replays once and prints "hit_tokens seconds".

#include <chrono>
#include <string>

#define main peer_main
#include PEER_SOURCE
#undef main

int main(int argc, char** argv) {
  const Options options = parse_args(argc, argv);
  const SimulationInput input = load_simulation_input(options);
  for (std::string line; std::getline(std::cin, line);) {
    const auto started = std::chrono::steady_clock::now();
    const Result result = simulate_trie_policy(input, options.capacity, options.policy == "optimal", options);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
    std::cout << result.hit_tokens << " " << taken.count() << std::endl;
  }
}
