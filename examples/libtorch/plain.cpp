// Fits a wide network to a made-up function. plain.cpp is the ordinary loop, and sliced.cpp is the
// same with batchfit. Usage: <program> [file for the weights]
#include <iostream>

#include <torch/torch.h>

int main(int argc, char **argv) try {
    torch::manual_seed(0);
    torch::nn::Sequential model(torch::nn::Linear(8, 2048), torch::nn::Tanh(),
                                torch::nn::Linear(2048, 1));
    torch::optim::Adam optimizer(model->parameters(), 1e-3);

    for (int step = 1; step <= 6; step++) {
        torch::Tensor inputs = torch::randn({8192, 8});
        torch::Tensor targets = inputs.sin().mean(1, /*keepdim=*/true);
        optimizer.zero_grad();
        torch::Tensor loss = torch::mse_loss(model->forward(inputs), targets);
        loss.backward();
        optimizer.step();
        std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
    }
    if (argc > 1) torch::save(model->parameters(), argv[1]);
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
